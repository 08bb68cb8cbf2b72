// SPDX-License-Identifier: Apache-2.0
// Reads a class as the interpreter does, so that no code of the class or of its metaclass runs.
// The stable ABI hides the fields of a class, and so has slower forms of these calls.
#pragma once

#include <boost/container/small_vector.hpp>

#include <string_view>

#include "objects.hpp"

namespace tensorlease::python {

inline PyTypeObject* as_type(nb::handle type) noexcept {
  return reinterpret_cast<PyTypeObject*>(type.ptr());
}

inline bool has_flag(nb::handle type, unsigned long flag) noexcept {
  return PyType_HasFeature(as_type(type), flag) != 0;
}

/// Returns the function in a slot such as `Py_tp_new`, or null.
template <typename Function = void*>
Function slot_of(nb::handle type, int slot) noexcept {
  return reinterpret_cast<Function>(PyType_GetSlot(as_type(type), slot));
}

/// Returns the dotted name of an immutable class, such as "numpy.ndarray", and an empty name for
/// any other. Python code can give a class any name, but cannot make it immutable.
std::string_view immutable_type_name(nb::handle type);

/// These return the attributes `__basicsize__`, `__itemsize__`, `__dictoffset__` and
/// `__weakrefoffset__`.
Py_ssize_t basic_size(nb::handle type);
Py_ssize_t item_size(nb::handle type);
Py_ssize_t dict_offset(nb::handle type);
Py_ssize_t weak_list_offset(nb::handle type);

/// The attributes of a class, as they lie in its dicts. The class must outlive this object.
class TypeAttributes {
 public:
  explicit TypeAttributes(nb::handle type);

  /// Returns what the class defines or inherits under a name, or null.
  [[nodiscard]] nb::object inherited(nb::handle name) const;
  /// Returns what a class of Python code itself defines under a name, or null.
  [[nodiscard]] nb::object own(nb::handle name) const;

 private:
  nb::handle type_;
#ifdef Py_LIMITED_API
  // These are the dicts of the classes in the method resolution order.
  boost::container::small_vector<nb::object, 4> dicts_;
#endif
};

}  // namespace tensorlease::python
