// SPDX-License-Identifier: Apache-2.0
// The general format of an object: a pickle, in which each plain array is an index in the manifest.
//
// The body lists the pickle's fragments, one for each write of the pickler. A short fragment lies
// in the body, and a long fragment lies in a tensor of the message.
#pragma once

#include <span>

#include "codec/array_table.hpp"

namespace tensorlease::python {

/// Appends the pickle of `object` to `out`, and returns its `SendContext`, which is defined in
/// `tensorlease._serialization.transport`. `channel_name` is a string or None.
nb::object write_pickle(nb::handle object, ArrayTable& table, nb::handle channel_name, Writer& out);

/// Unpickles a body. `arrays` are the arrays of the message's manifest.
nb::object read_pickle(std::string_view body, const Message& message,
                       std::span<const nb::object> arrays);

/// Adds what `tensorlease._serialization.pickling` needs to the native module.
void bind_pickling(nb::module_& module);

}  // namespace tensorlease::python
