// SPDX-License-Identifier: Apache-2.0
// The fast format of an object: a walk of its dicts, lists, tuples, plain values, arrays, numpy
// scalars and the instances that instances.hpp can take apart, with a tag before each value.
//
// It saves the microseconds that starting a pickler costs. A large object gains nothing from that,
// so the walk gives up early, and never wastes much work on an object that must be pickled.
#pragma once

#include <span>

#include "codec/array_table.hpp"

namespace tensorlease::python {

/// Appends the walk of `object` to `out`. Returns false if the object must be pickled, because it
/// contains another type or a cycle, or is deep or large. Arrays that were added to `table` stay.
bool write_walk(nb::handle object, ArrayTable& table, Writer& out);

/// Rebuilds the object from a body. `arrays` are the arrays of the message's manifest.
nb::object read_walk(std::string_view body, const Message& message,
                     std::span<const nb::object> arrays);

}  // namespace tensorlease::python
