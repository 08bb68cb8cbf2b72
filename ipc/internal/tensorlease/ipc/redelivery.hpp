// SPDX-License-Identifier: Apache-2.0
// Lets a language binding give a message back when its receive is interrupted after the message was
// taken. This is no part of the stable API.
#pragma once

#include "tensorlease/queue.hpp"
#include "tensorlease/topic.hpp"

namespace tensorlease::detail {

struct TENSORLEASE_API Redelivery {
  /// Makes a message that was just received the next message that this process receives from the
  /// same queue or subscription.
  static void give_back(const Queue& queue, Message message);
  static void give_back(const Subscription& subscription, Message message);
  /// Returns a task that nobody has begun to work on, without counting the attempt.
  static void give_back(Task task) noexcept;
  /// Sends the messages that were given back to queues on those queues again, where there is room.
  /// Call this when the process is about to end. Dropping the last handle to a queue does the same
  /// for that queue.
  static void send_again();
};

}  // namespace tensorlease::detail
