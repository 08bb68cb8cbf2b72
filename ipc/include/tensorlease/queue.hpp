// SPDX-License-Identifier: Apache-2.0
// `Queue`, which carries each message to one receiver.
#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "tensorlease/export.hpp"
#include "tensorlease/message.hpp"
#include "tensorlease/options.hpp"

namespace tensorlease {

namespace detail {
class QueueState;
struct Redelivery;
class Watch;
}  // namespace detail

/// The first process to name a queue fixes its options. Later processes may leave an option out,
/// and get `InvalidArgument` for a value that differs.
struct QueueOptions {
  /// How many messages may wait: from 1 to `Queue::max_capacity`, or `Queue::unbounded`. The
  /// default is 64.
  std::optional<std::size_t> capacity = std::nullopt;
  /// The stream ends once this many processes have begun sending and all have finished or died. By
  /// default, or with 0, only `close()` ends the stream.
  std::optional<std::size_t> senders = std::nullopt;
  /// A temporary queue ends, with its messages, when no process has a handle to the queue. By
  /// default a queue lasts until `Domain::remove_queue` or the end of the domain.
  std::optional<bool> temporary = std::nullopt;
};

/// Carries each message to one receiver, in the order sent, between any number of processes and
/// threads. Every call is thread-safe. Copies of the handle, and the handles that a forked child
/// inherits, refer to the same queue.
class TENSORLEASE_API Queue {
 public:
  static constexpr std::size_t max_capacity = std::size_t{1} << 24;
  static constexpr std::size_t unbounded = std::numeric_limits<std::size_t>::max();

  // A move copies, so that no handle is ever null.
  Queue(const Queue&) = default;
  Queue& operator=(const Queue&) = default;
  ~Queue() = default;

  /// Sends a message, waiting for room. The tensors are shared, not copied, and stay usable. Once
  /// this call returns, the message does not depend on this process. Throws `ClosedError` after the
  /// end of the stream, `InvalidArgument` for a tensor of another domain or a repeated name, and
  /// `OutOfMemory` if a large payload does not fit.
  void send(const Message& message) const;
  /// Sends a message as above, but returns false if there was no room in time.
  [[nodiscard]] bool send(const Message& message, Timeout timeout) const;
  [[nodiscard]] bool try_send(const Message& message) const { return send(message, Timeout{0}); }

  /// Returns the next message, or nothing at the end of the stream or after `timeout`. `ended()`
  /// tells those two cases apart.
  [[nodiscard]] std::optional<Message> receive(Timeout timeout = Timeout::max()) const;
  [[nodiscard]] std::optional<Message> try_receive() const { return receive(Timeout{0}); }

  /// Ends the stream for every process. Messages already sent can still be received.
  void close() const;
  /// Returns true once no message is left, and the stream is closed or its declared senders are
  /// gone.
  [[nodiscard]] bool ended() const;

  /// Counts this process as one of the declared senders. The first send does so too; call this
  /// earlier so that receivers also notice a death before the first send. Throws `LimitError` if
  /// all the declared senders have begun already. A forked child is not a sender until it sends or
  /// calls this.
  void begin_sending() const;
  /// Counts this process as a sender that has finished, as dropping its last handle does.
  void finish_sending() const;

  [[nodiscard]] const std::string& name() const noexcept;
  [[nodiscard]] std::size_t capacity() const noexcept;
  /// Returns how many messages wait. Another process may change the number at any moment.
  [[nodiscard]] std::size_t size() const;

 private:
  friend class Domain;
  friend struct detail::Redelivery;
  friend class detail::Watch;
  explicit Queue(std::shared_ptr<detail::QueueState> state) noexcept : state_(std::move(state)) {}

  std::shared_ptr<detail::QueueState> state_;
};

}  // namespace tensorlease
