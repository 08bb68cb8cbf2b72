// SPDX-License-Identifier: Apache-2.0
// The state behind a `Subscription` handle.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "message/returned_messages.hpp"
#include "topic/topic_state.hpp"

namespace tensorlease::detail {

/// Owns a subscriber slot in a topic, and waits for the topic's messages. This class is
/// thread-safe.
class Subscriber : boost::noncopyable {
 public:
  explicit Subscriber(std::shared_ptr<TopicState> topic);
  ~Subscriber() { close(); }

  std::optional<Message> receive(Timeout timeout);
  /// Does the work of `Redelivery::give_back`.
  void give_back(Message message);
  void close() noexcept;
  bool ended();
  std::size_t unread();
  /// Returns whether a receive would end without waiting.
  bool can_receive();

  [[nodiscard]] const TopicState& topic() const noexcept { return *topic_; }
  [[nodiscard]] const std::string& name() const noexcept { return topic_->name(); }

 private:
  class ActiveCall;

  void check_owner() const;
  [[nodiscard]] bool is_closed() const noexcept { return (calls_.load() & closed) != 0; }
  std::optional<Message> take(const Context& context);
  bool is_at_end(bool probe_senders) noexcept;

  static constexpr std::uint32_t closed = 1;
  static constexpr std::uint32_t one_call = 2;

  std::shared_ptr<TopicState> topic_;
  const Log& log_;
  HoldWord owner_;  // In a forked child, this is still the parent's word.
  SubscriberSlot* slot_;
  // This counts the calls in progress, and has the `closed` bit. The slot is freed only when no
  // thread is using it, since its next owner may come at once.
  std::atomic<std::uint32_t> calls_{0};
  std::atomic<bool> slot_freed_{false};
  Waiter waiter_;
  ReturnedMessages returned_{topic_->member()};
};

}  // namespace tensorlease::detail
