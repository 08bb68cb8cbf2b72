// SPDX-License-Identifier: Apache-2.0
// `Task`, a message that its queue keeps until the taker has finished with it, and `TaskError`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "tensorlease/error.hpp"
#include "tensorlease/export.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease {

namespace detail {
class QueueState;
struct Redelivery;

/// Names one attempt at a task.
struct TaskLease {
  std::uint32_t record = 0;
  std::uint32_t attempt = 0;
  std::uint64_t taker = 0;  ///< These are the bits of the member's word.
};
}  // namespace detail

/// A message from `Queue::take`. Unless `finish` is called, the message goes to another receiver
/// when this object is destroyed or its process dies. That receiver gets the same memory, so do not
/// write to the tensors.
///
/// One thread at a time may use a task. It belongs to the process that took it: in a forked child,
/// `finish` and the destructor do nothing.
class TENSORLEASE_API Task {
 public:
  Task(Task&& other) noexcept = default;
  Task& operator=(Task&& other) noexcept;
  ~Task();

  /// Returns the message, which stays valid after `finish`.
  [[nodiscard]] const Message& message() const noexcept { return message_; }
  /// Returns 1 for the message's first taker, 2 for the next, and so on.
  [[nodiscard]] std::size_t attempt() const noexcept { return lease_.attempt; }
  /// Removes the message from its queue for good. A second call does nothing.
  void finish() noexcept;

 private:
  friend class Queue;
  friend struct detail::Redelivery;
  Task(std::shared_ptr<detail::QueueState> queue, detail::TaskLease lease, Message message) noexcept
      : queue_(std::move(queue)), lease_(lease), message_(std::move(message)) {}

  std::shared_ptr<detail::QueueState> queue_;  // This is null once the attempt has ended.
  detail::TaskLease lease_;
  Message message_;
};

/// A message was taken `QueueOptions::max_attempts` times, and never finished. The queue's next
/// receiver gets this error in the message's place, and the queue no longer has the message.
class TENSORLEASE_API TaskError : public Error {
 public:
  TaskError(const std::string& what, Message message)
      : Error(what), message_(std::make_shared<const Message>(std::move(message))) {}

  [[nodiscard]] const Message& message() const noexcept { return *message_; }

 private:
  std::shared_ptr<const Message> message_;
};

}  // namespace tensorlease
