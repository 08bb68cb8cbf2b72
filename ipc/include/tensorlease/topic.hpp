// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "tensorlease/export.hpp"
#include "tensorlease/message.hpp"
#include "tensorlease/options.hpp"

namespace tensorlease {

namespace detail {
struct Redelivery;
class Subscriber;
class TopicState;
}  // namespace detail

/// The first process to name a topic fixes its options. Later ones may leave them out; a value that
/// differs throws `InvalidArgument`.
struct TopicOptions {
  /// By default `TopicPolicy::wait`.
  std::optional<TopicPolicy> policy = std::nullopt;
  /// How many messages the slowest subscriber may have unread, from 1 to `Topic::max_capacity`. By
  /// default 64. With `TopicPolicy::latest` it is always 1.
  std::optional<std::size_t> capacity = std::nullopt;
  /// As in `QueueOptions`.
  std::optional<std::size_t> senders = std::nullopt;
  /// A temporary topic ends when no process has a handle to it or a subscription. By default a
  /// topic lasts until `Domain::remove_topic` or the end of the domain.
  std::optional<bool> temporary = std::nullopt;
};

/// One subscriber's place in a topic. It ends with `close`, its last handle or its process.
///
/// Every call is thread-safe; threads that share one take turns at its messages. It belongs to the
/// process that subscribed: a forked child neither keeps it alive nor can use it, and gets
/// `InvalidArgument` if it tries.
class TENSORLEASE_API Subscription {
 public:
  // A move copies, so that no handle is ever null.
  Subscription(const Subscription&) = default;
  Subscription& operator=(const Subscription&) = default;
  ~Subscription() = default;

  /// The next message, or nothing at the end of the stream or after `timeout`; `ended()` tells
  /// which. Every subscriber gets the same memory, so treat it as read-only.
  [[nodiscard]] std::optional<Message> receive(Timeout timeout = Timeout::max()) const;
  [[nodiscard]] std::optional<Message> try_receive() const { return receive(Timeout{0}); }

  /// Leaves the topic, giving up what is unread. The other subscribers go on.
  void close() const noexcept;
  /// True once this is closed, or the topic's stream has ended and no message is left to read.
  [[nodiscard]] bool ended() const;
  /// How many messages are unread.
  [[nodiscard]] std::size_t size() const;

 private:
  friend class Topic;
  friend struct detail::Redelivery;
  explicit Subscription(std::shared_ptr<detail::Subscriber> state) noexcept
      : state_(std::move(state)) {}

  std::shared_ptr<detail::Subscriber> state_;
};

/// Carries each message to every subscriber, in one order, from any number of processes and
/// threads. Every call is thread-safe. Copies of the handle, and those that a forked child
/// inherits, mean the same topic.
class TENSORLEASE_API Topic {
 public:
  static constexpr std::size_t max_capacity = std::size_t{1} << 24;
  static constexpr std::size_t max_subscribers = 4096;

  // A move copies, so that no handle is ever null.
  Topic(const Topic&) = default;
  Topic& operator=(const Topic&) = default;
  ~Topic() = default;

  /// Sends to all subscribers at once. With `TopicPolicy::wait` it waits until the slowest has
  /// room, and a message that has no subscriber is dropped. Shares and throws as `Queue::send`.
  void send(const Message& message) const;
  /// The same, but false if there was no room in time. Then nobody gets the message.
  [[nodiscard]] bool send(const Message& message, Timeout timeout) const;
  [[nodiscard]] bool try_send(const Message& message) const { return send(message, Timeout{0}); }

  /// Starts with the next message sent or, with `TopicPolicy::latest`, with the one that is kept.
  /// Throws `LimitError` beyond `max_subscribers`.
  [[nodiscard]] Subscription subscribe() const;
  /// How many subscriptions there are, in all processes. Others may change it at once.
  [[nodiscard]] std::size_t subscribers() const;
  /// Waits until there are at least `count`. False after `timeout`, or if the stream has ended.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  bool wait_for_subscribers(std::size_t count, Timeout timeout = Timeout::max()) const;

  /// Ends the stream for every process. Subscribers can still receive what was sent.
  void close() const;
  /// As in `Queue`.
  void begin_sending() const;
  void finish_sending() const;

  [[nodiscard]] const std::string& name() const noexcept;
  [[nodiscard]] TopicPolicy policy() const noexcept;
  [[nodiscard]] std::size_t capacity() const noexcept;

 private:
  friend class Domain;
  explicit Topic(std::shared_ptr<detail::TopicState> state) noexcept : state_(std::move(state)) {}

  std::shared_ptr<detail::TopicState> state_;
};

}  // namespace tensorlease
