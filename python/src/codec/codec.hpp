// SPDX-License-Identifier: Apache-2.0
// Python objects as messages.
//
// Each array in the object lies in one of the message's tensors. Those directly under a string key
// of an outermost dict are tensors with that key as their name, which is all that a C++ receiver
// needs. The payload is
//
//   | magic | route | size of the body | body | manifest of the arrays |
//
// The body is a walk of the object (walk.hpp), or else a pickle (pickled.hpp).
#pragma once

#include "codec/cargo.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease::python {

/// The tensors of other domains that a message for `queue` holds by tickets, as it does where it
/// shares in place. They are freed with the queue if the message is never received.
struct Loans {
  /// Frees them now, for a message that was not sent.
  void take_back() const {
    if (sending.is_valid()) sending.attr("take_back")();
  }

  const Queue& queue;
  nb::object sending = {};
};

Message encode(nb::handle object, const Domain& domain, Sharing sharing, Loans* loans = nullptr);

/// A message that no `encode` made becomes a `tensorlease.Message`. After an exception, the same
/// message can be decoded again.
nb::object decode(const Message& message, Access access);

}  // namespace tensorlease::python
