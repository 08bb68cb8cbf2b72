// SPDX-License-Identifier: Apache-2.0
// The state behind a `Queue` handle.
#pragma once

#include <optional>
#include <string>

#include "channel/stream_end.hpp"
#include "channel/waiter.hpp"
#include "message/returned_messages.hpp"
#include "queue/task_table.hpp"
#include "tensorlease/core/named_object.hpp"
#include "tensorlease/queue.hpp"

namespace tensorlease::detail {

/// Opens or creates a queue's named object, and checks `options` against the queue.
OpenObject open_queue(Member& member, std::string_view name, const QueueOptions& options);

/// What `QueueState::take` returns.
struct LeasedMessage {
  TaskLease lease;
  Message message;
};

/// The state that this process's handles to one queue share. It adds waiting and the end of the
/// stream to the steps of `Ring` and `TaskTable`. This class is thread-safe.
class QueueState : boost::noncopyable {
 public:
  QueueState(Member& member, OpenObject object);
  ~QueueState() { send_again(); }

  bool send(const Message& message, Timeout timeout);
  std::optional<Message> receive(Timeout timeout);
  bool ended();
  /// These two calls return whether a receive, or a send, would end without waiting.
  bool can_receive();
  bool can_send();
  std::optional<LeasedMessage> take(Timeout timeout);
  /// These two calls end an attempt. `abandon` leaves the task with that count of attempts.
  void finish(TaskLease lease) noexcept;
  void abandon(TaskLease lease, std::uint32_t attempts) noexcept;
  /// These two calls do the work of `Redelivery`.
  void give_back(Message message);
  void send_again() noexcept;

  [[nodiscard]] const Member& member() const noexcept { return member_; }
  [[nodiscard]] QueueBody& body() const noexcept { return ring_.body(); }
  [[nodiscard]] StreamEnd& end() noexcept { return end_; }
  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] QueueStats stats() const noexcept { return ring_.stats(); }
  [[nodiscard]] std::size_t size() const noexcept;

 private:
  /// Puts a message in a cell. Returns false if there is no room before the `CallDeadline`.
  bool place(const Context& context, OutgoingMessage& outgoing);
  /// Calls `claim()` until it gives `claimed`, the stream ends, or `timeout` has passed. Returns
  /// whether it claimed. `slept` is as for `Waiter::wait`.
  template <typename Claim>
  bool wait_to_receive(Timeout timeout, bool& slept, Claim claim);
  [[nodiscard]] std::span<SharedWord> senders() const noexcept;

  // The calls below are in queue_tasks.cpp. Those that return an index give this member that
  // record.
  std::uint32_t reserve_record(const Context& context);
  [[nodiscard]] bool has_returned_task() const noexcept;
  std::optional<std::uint32_t> claim_returned_task(HoldWord self) noexcept;
  Ring::Outcome claim_task(const Context& context, std::uint32_t& index);
  std::optional<std::uint32_t> lease_given_back(const Context& context);
  /// Removes a task that has come back, and returns its message. Throws `TaskError` instead if the
  /// task has used up its attempts.
  Message remove_task(std::uint32_t index, IncomingMessage& incoming);

  Member& member_;
  Storage control_storage_;  // This handle also keeps the member alive.
  Ring ring_;
  TaskTable tasks_{ring_};
  StreamEnd end_;
  std::string name_;
  Waiter waiter_;
  ReturnedMessages returned_{member_};
  // No task was waiting when `TaskState::returns` had this value.
  std::atomic<std::uint64_t> searched_returns_{0};
  // Searches of the table begin at the record that this process claimed last.
  std::atomic<std::uint32_t> last_record_{0};
};

template <typename Claim>
bool QueueState::wait_to_receive(Timeout timeout, bool& slept, Claim claim) {
  Ring::Outcome outcome{};
  waiter_.wait(ring_.body().readable, timeout, slept, [&] {
    outcome = claim();
    if (outcome != Ring::Outcome::none) return outcome == Ring::Outcome::claimed;
    if (!end_.is_closed(false)) return false;
    outcome = claim();
    if (outcome != Ring::Outcome::none) return outcome == Ring::Outcome::claimed;
    return !tasks_.keeps_stream_open(member_.self());
  });
  if (outcome == Ring::Outcome::claimed) return true;
  // Other receivers may sleep behind the last busy cell of a closed queue, and nothing else would
  // wake them.
  if (slept && end_.is_marked_closed()) ring_.body().readable.notify_all();
  return false;
}

}  // namespace tensorlease::detail
