// SPDX-License-Identifier: Apache-2.0
// The fast route of a message: a tagged walk of dicts, lists, tuples, plain values and arrays.
//
// It saves the microseconds that starting a pickler costs. A large object gains nothing from that,
// so the walk gives up early, and never wastes much work on an object that needs pickle.
#pragma once

#include <span>

#include "codec/cargo.hpp"

namespace tensorlease::python {

/// Appends the walk of `object` to `out`. False if the object needs pickle: it has another type or
/// a cycle in it, or is deep or large. The arrays that were added to `cargo` stay there.
bool write_walk(nb::handle object, Cargo& cargo, Writer& out);

nb::object read_walk(std::string_view body, const Message& message,
                     std::span<const nb::object> arrays);

}  // namespace tensorlease::python
