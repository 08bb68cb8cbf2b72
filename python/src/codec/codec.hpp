// SPDX-License-Identifier: Apache-2.0
// The object codec, which turns a Python object into a message and back.
//
// Each array in the object lies in one of the message's tensors. Under the copy policy, an array
// that is directly under a string key of an outermost dict is a tensor with that key as its name,
// which is all that a C++ receiver needs. The payload is
//
//   | magic | flags and format | size of the body | body | manifest of the arrays |
//
// The format says whether the body is a walk of the object (walk_format.hpp) or a pickle
// (pickle_format.hpp). The flags are the upper four bits of the same byte. Reducers set them, and
// `tensorlease._serialization.transport` defines them.
#pragma once

#include "codec/array_table.hpp"
#include "codec/manifest.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease::python {

/// The tickets that were issued while a message for `queue` was encoded in place. They hold tensors
/// of other domains, and are revoked when the queue ends if the message is never received.
struct PendingTickets {
  /// Revokes the tickets at once, because the message was not sent.
  void revoke() const {
    if (send_context.is_valid()) send_context.attr("undo")();
  }

  const Queue& queue;
  nb::object send_context = {};
};

/// Encodes `object` as a message of `domain`.
Message encode(nb::handle object, const Domain& domain, Sharing sharing,
               PendingTickets* tickets = nullptr, Handover* handover = nullptr,
               CopyBudget* budget = nullptr);

/// Encodes by the copy policy. Returns nothing if the copies of the arrays exceed the budget.
std::optional<Message> encode_within(CopyBudget budget, nb::handle object, const Domain& domain);
/// Returns whether an error from encoding, of C++ or of Python, says that memory ran out.
bool is_out_of_memory(const std::exception& error);

/// Decodes a message. A message that `encode` did not make becomes a `tensorlease.Message`. If this
/// throws, the same message can be decoded again.
nb::object decode(const Message& message, Writability writability);

/// Returns the flags of an encoded object without decoding it, or zero for any other message.
unsigned flags_of(const Message& message);

}  // namespace tensorlease::python
