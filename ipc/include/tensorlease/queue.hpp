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
#include "tensorlease/task.hpp"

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
  /// If the declared senders are all gone and one of them did not call `finish_sending`, the stream
  /// stays open for this long, so that a restarted sender can take its place. The default is 0.
  std::optional<Timeout> restart_timeout = std::nullopt;
  /// How many times a message may be taken as a task, from 1 to 65,535. The default is 3.
  std::optional<std::size_t> max_attempts = std::nullopt;
};

/// Carries each message to one receiver, in the order sent, between any number of processes and
/// threads. Every call is thread-safe. Copies of the handle, and the handles that a forked child
/// inherits, refer to the same queue.
class TENSORLEASE_API Queue {
 public:
  static constexpr std::size_t max_capacity = std::size_t{1} << 24;
  static constexpr std::size_t unbounded = std::numeric_limits<std::size_t>::max();
  static constexpr std::size_t max_tasks = 65'520;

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
  /// tells those two cases apart. A task that has come back goes before newer messages. Throws
  /// `TaskError` in place of a task that has used up its attempts.
  [[nodiscard]] std::optional<Message> receive(Timeout timeout = Timeout::max()) const;
  [[nodiscard]] std::optional<Message> try_receive() const { return receive(Timeout{0}); }
  /// Does what `receive` does, but the queue keeps the message until `Task::finish` is called.
  /// Throws `LimitError` if `max_tasks` are unfinished.
  [[nodiscard]] std::optional<Task> take(Timeout timeout = Timeout::max()) const;

  /// Ends the stream for every process. Messages already sent can still be received.
  void close() const;
  /// Returns true once no message is left, and the stream is closed or its declared senders are
  /// gone. Another process's unfinished task may still come back, so it counts as left, unless this
  /// process has an unfinished task too.
  [[nodiscard]] bool ended() const;

  /// Counts this process as one of the declared senders. The first send does so too; call this
  /// earlier so that receivers also notice a death before the first send. If all the declared
  /// senders have begun already, this takes the place of one that has died, or else throws
  /// `LimitError`. A forked child is not a sender until it sends or calls this.
  void begin_sending() const;
  /// Counts this process as a sender that has finished. Without a `restart_timeout`, dropping its
  /// last handle does the same.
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
