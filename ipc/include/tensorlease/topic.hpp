// SPDX-License-Identifier: Apache-2.0
// `Topic`, which carries each message to every subscriber, and `Subscription`.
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
class Watch;
}  // namespace detail

/// The first process to name a topic fixes its options. Later processes may leave an option out,
/// and get `InvalidArgument` for a value that differs.
struct TopicOptions {
  /// The default is `TopicPolicy::wait`.
  std::optional<TopicPolicy> policy = std::nullopt;
  /// How many messages the slowest subscriber may have unread, from 1 to `Topic::max_capacity`. The
  /// default is 64. With `TopicPolicy::latest` the capacity is always 1.
  std::optional<std::size_t> capacity = std::nullopt;
  /// This option means the same as `QueueOptions::senders`.
  std::optional<std::size_t> senders = std::nullopt;
  /// A temporary topic ends when no process has a handle or a subscription to the topic. By default
  /// a topic lasts until `Domain::remove_topic` or the end of the domain.
  std::optional<bool> temporary = std::nullopt;
  /// This option means the same as `QueueOptions::restart_timeout`.
  std::optional<Timeout> restart_timeout = std::nullopt;
};

/// One subscriber's position in a topic. A subscription ends with `close`, with its last handle, or
/// with its process.
///
/// Every call is thread-safe, and threads that share a subscription each get some of its messages.
/// A subscription belongs to the process that subscribed. A forked child does not keep it alive,
/// and gets `InvalidArgument` if it tries to use it.
class TENSORLEASE_API Subscription {
 public:
  // A move copies, so that no handle is ever null.
  Subscription(const Subscription&) = default;
  Subscription& operator=(const Subscription&) = default;
  ~Subscription() = default;

  /// Returns the next message, or nothing at the end of the stream or after `timeout`. `ended()`
  /// tells those two cases apart. Every subscriber gets the same memory, so treat the tensors as
  /// read-only.
  [[nodiscard]] std::optional<Message> receive(Timeout timeout = Timeout::max()) const;
  [[nodiscard]] std::optional<Message> try_receive() const { return receive(Timeout{0}); }

  /// Leaves the topic, and gives up the unread messages. The other subscribers go on.
  void close() const noexcept;
  /// Returns true once this subscription is closed, or the topic's stream has ended and no message
  /// is left to read.
  [[nodiscard]] bool ended() const;
  /// Returns how many messages are unread.
  [[nodiscard]] std::size_t size() const;

 private:
  friend class Topic;
  friend struct detail::Redelivery;
  friend class detail::Watch;
  explicit Subscription(std::shared_ptr<detail::Subscriber> state) noexcept
      : state_(std::move(state)) {}

  std::shared_ptr<detail::Subscriber> state_;
};

/// Carries each message to every subscriber, in one order, from any number of processes and
/// threads. Every call is thread-safe. Copies of the handle, and the handles that a forked child
/// inherits, refer to the same topic.
class TENSORLEASE_API Topic {
 public:
  static constexpr std::size_t max_capacity = std::size_t{1} << 24;
  static constexpr std::size_t max_subscribers = 4096;

  // A move copies, so that no handle is ever null.
  Topic(const Topic&) = default;
  Topic& operator=(const Topic&) = default;
  ~Topic() = default;

  /// Sends a message to all subscribers at once. With `TopicPolicy::wait` the call waits until the
  /// slowest subscriber has room, and a message that has no subscriber is dropped. It shares the
  /// tensors and throws as `Queue::send` does.
  void send(const Message& message) const;
  /// Sends a message as above, but returns false if there was no room in time. Then nobody gets the
  /// message.
  [[nodiscard]] bool send(const Message& message, Timeout timeout) const;
  [[nodiscard]] bool try_send(const Message& message) const { return send(message, Timeout{0}); }

  /// Returns a subscription that starts with the next message sent or, with `TopicPolicy::latest`,
  /// with the message that is kept. Throws `LimitError` beyond `max_subscribers`.
  [[nodiscard]] Subscription subscribe() const;
  /// Returns how many subscriptions all processes have. Another process may change the number at
  /// any moment.
  [[nodiscard]] std::size_t subscribers() const;
  /// Waits until there are at least `count` subscriptions. Returns false after `timeout`, or if the
  /// stream has ended.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  bool wait_for_subscribers(std::size_t count, Timeout timeout = Timeout::max()) const;

  /// Ends the stream for every process. Subscribers can still receive what was sent.
  void close() const;
  /// These two calls work as those of `Queue` do.
  void begin_sending() const;
  void finish_sending() const;

  [[nodiscard]] const std::string& name() const noexcept;
  [[nodiscard]] TopicPolicy policy() const noexcept;
  [[nodiscard]] std::size_t capacity() const noexcept;

 private:
  friend class Domain;
  friend class detail::Watch;
  explicit Topic(std::shared_ptr<detail::TopicState> state) noexcept : state_(std::move(state)) {}

  std::shared_ptr<detail::TopicState> state_;
};

}  // namespace tensorlease
