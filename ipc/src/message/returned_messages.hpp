// SPDX-License-Identifier: Apache-2.0
// The messages that an interrupted receive gave back; see `Redelivery`.
#pragma once

#include <atomic>
#include <cstddef>
#include <optional>
#include <vector>

#include "tensorlease/core/member.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease::detail {

/// The messages that this process took from one queue or subscription and gave back. After a fork
/// they belong to the parent only. This class is thread-safe.
class ReturnedMessages {
 public:
  explicit ReturnedMessages(const Member& member) noexcept : member_(member) {}

  void push(Message message);
  /// Returns whether `pop` has anything to return or to discard.
  [[nodiscard]] bool is_pending() const noexcept { return count_ != 0; }
  /// Returns the message that was given back last. Discards the messages that a fork inherited.
  std::optional<Message> pop() noexcept;
  [[nodiscard]] std::size_t size() const noexcept {
    return count_ != 0 && owner_ == member_.self() ? count_.load() : 0;
  }

 private:
  const Member& member_;
  // These three fields change only with the fork gate closed.
  std::vector<Message> messages_;
  std::atomic<std::size_t> count_{0};
  std::atomic<HoldWord> owner_{};
};

}  // namespace tensorlease::detail
