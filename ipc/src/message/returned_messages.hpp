// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <atomic>
#include <cstddef>
#include <optional>
#include <vector>

#include "tensorlease/core/member.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease::detail {

/// Messages that this process took from one queue or subscription and gave back. They stay the
/// parent's after a fork. Thread-safe.
class ReturnedMessages {
 public:
  explicit ReturnedMessages(const Member& member) noexcept : member_(member) {}

  void push(Message message);
  /// Whether `pop` has anything to return, or to discard.
  [[nodiscard]] bool is_pending() const noexcept { return count_ != 0; }
  /// The one that was given back last. It discards those that were inherited.
  std::optional<Message> pop() noexcept;
  [[nodiscard]] std::size_t size() const noexcept {
    return count_ != 0 && owner_ == member_.self() ? count_.load() : 0;
  }

 private:
  const Member& member_;
  // All three change with the fork gate closed.
  std::vector<Message> messages_;
  std::atomic<std::size_t> count_{0};
  std::atomic<HoldWord> owner_{};
};

}  // namespace tensorlease::detail
