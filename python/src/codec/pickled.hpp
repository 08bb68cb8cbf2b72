// SPDX-License-Identifier: Apache-2.0
// The general route of a message: a pickle, in which each plain array is an index in the manifest.
//
// The body lists the pickle's parts in the order in which the pickler wrote them. A short part lies
// in the body, and a long one in a tensor of the message.
#pragma once

#include <span>

#include "codec/cargo.hpp"

namespace tensorlease::python {

/// Returns the pickle's `tensorlease._serialization.transport.Sending`. `channel_name` is a string
/// or None.
nb::object write_pickle(nb::handle object, Cargo& cargo, nb::handle channel_name, Writer& out);

nb::object read_pickle(std::string_view body, const Message& message,
                       std::span<const nb::object> arrays);

/// Adds what `tensorlease._serialization.pickling` needs to the native module.
void bind_pickling(nb::module_& module);

}  // namespace tensorlease::python
