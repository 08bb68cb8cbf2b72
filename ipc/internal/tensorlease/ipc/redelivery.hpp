// SPDX-License-Identifier: Apache-2.0
// For language bindings, whose receive can be interrupted after it has its message. No part of the
// stable API.
#pragma once

#include "tensorlease/queue.hpp"
#include "tensorlease/topic.hpp"

namespace tensorlease::detail {

struct TENSORLEASE_API Redelivery {
  /// Makes a message that was just received the next that this process receives from there.
  static void give_back(const Queue& queue, Message message);
  static void give_back(const Subscription& subscription, Message message);
  /// For a process that is about to end: sends what was given back to queues on them again, where
  /// there is room. Dropping the last handle of a queue does the same.
  static void send_again();
};

}  // namespace tensorlease::detail
