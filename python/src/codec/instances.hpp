// SPDX-License-Identifier: Apache-2.0
// Taking instances of classes apart, and putting them together, with the result that pickle has.
//
// An instance is taken apart only if pickling it would run none of the program's own code. The walk
// can then still give up, and the pickler calls each `__reduce__` or `__getstate__` exactly once.
// Classes are examined anew for each message, since a program may change or replace them.
//
// The receiver may have another class under the same name. Any step that is not the usual one, and
// so any error, is left to the unpickler.
#pragma once

#include <boost/container/small_vector.hpp>

#include <cstdint>
#include <optional>
#include <string_view>

#include "objects.hpp"

namespace tensorlease::python {

/// How pickle treats the instances of a class.
enum class Pickling : std::uint8_t {
  /// It would run the program's code, or raise an error.
  other,
  /// It keeps the instance's `__dict__` and slots.
  attributes,
  /// It also passes the tuple's items to `__new__`.
  named_tuple,
  /// It keeps a list of the fields' values, as for a frozen dataclass with slots.
  fields,
  /// It calls the class with arguments that the standard library chooses, as for an enum or a date.
  call,
};

struct ClassPlan {
  Pickling pickling = Pickling::other;
  nb::object module_name = {};
  nb::object qualified_name = {};
  /// This is a list of the names of the slots or of the fields, or else null.
  nb::object member_names = {};
};

struct Attribute {
  nb::object name;
  nb::object value;
};
using Attributes = boost::container::small_vector<Attribute, 8>;
using Values = boost::container::small_vector<nb::object, 8>;

/// What pickle would save of one instance. Each value has one reference from here.
struct InstanceParts {
  Values arguments;
  Values fields;
  Attributes attributes;
  Attributes slots;
};

/// Returns whether `copyreg` or `ForkingPickler` has a reducer for exactly this class.
bool has_registered_reducer(nb::handle type);
/// Returns whether the program has replaced `ForkingPickler.dumps`, as with dill.
bool is_forking_pickler_replaced();

/// Examines a class that has no registered reducer.
ClassPlan plan_class(nb::handle type);
/// Fills `parts`, or returns false if this instance must be pickled after all.
bool take_apart(nb::handle instance, const ClassPlan& plan, InstanceParts& parts);

/// Returns the class of that name, and imports its module if that is needed.
nb::object find_class(std::string_view module_name, std::string_view qualified_name);
/// Returns `type.__new__(type, *arguments)`.
nb::object new_instance(nb::handle type, nb::handle arguments);
/// Each of these two gives a new instance its state.
void set_attributes(nb::handle instance, const Attributes& attributes, const Attributes& slots);
void set_fields(nb::handle instance, const Values& fields);

}  // namespace tensorlease::python
