// SPDX-License-Identifier: Apache-2.0
// The calls of `QueueState` that take tasks, end their attempts, and give them up.
#include "channel/guarded_message.hpp"
#include "queue/queue_state.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

std::uint32_t QueueState::reserve_record(const Context& context) {
  while (true) {
    const std::uint32_t size = tasks_.size();
    // Relaxed: where a search begins is only a guess.
    if (const auto index =
            tasks_.reserve(context.self, last_record_.load(std::memory_order_relaxed))) {
      last_record_.store(*index, std::memory_order_relaxed);
      return *index;
    }
    tasks_.grow(member_, context, size);
  }
}

bool QueueState::has_returned_task() const noexcept {
  if (tasks_.size() == 0) return false;
  tasks_.repair_if_due(member_.self());
  return ring_.body().tasks.returns.load() != searched_returns_.load() &&
         tasks_.count_waiting() != 0;
}

std::optional<std::uint32_t> QueueState::claim_returned_task(HoldWord self) noexcept {
  tasks_.repair_if_due(self);
  const std::uint64_t returns = ring_.body().tasks.returns.load();
  if (returns == searched_returns_.load()) return std::nullopt;
  const std::optional<std::uint32_t> index = tasks_.claim_waiting(self, last_record_.load());
  if (index) {
    last_record_.store(*index);
  } else {
    searched_returns_.store(returns);
  }
  return index;
}

// Makes a task of a message that an interrupted `receive` gave back to this process.
std::optional<std::uint32_t> QueueState::lease_given_back(const Context& context) {
  std::optional<Message> message = returned_.pop();
  if (!message) return std::nullopt;
  try {
    OutgoingMessage outgoing(member_, context, *message);
    const std::uint32_t index = reserve_record(context);
    outgoing.place(tasks_.record(index).message, tasks_.holder(index));
    tasks_.set(index, TaskWord(TaskWord::State::running, 1, context.self));
    return index;
  } catch (...) {
    returned_.push(*std::move(message));
    throw;
  }
}

Ring::Outcome QueueState::claim_task(const Context& context, std::uint32_t& index) {
  std::optional<std::uint32_t> found;
  if (returned_.is_pending()) found = lease_given_back(context);
  if (!found) found = claim_returned_task(context.self);
  if (found) {
    index = *found;
    return Ring::Outcome::claimed;
  }

  Ring::Claim cell;
  Ring::Outcome outcome = ring_.find_message(context.self, cell);
  if (outcome != Ring::Outcome::claimed) return outcome;
  index = reserve_record(context);
  while (outcome == Ring::Outcome::claimed && !tasks_.take_from(context.self, index, cell)) {
    outcome = ring_.find_message(context.self, cell);
  }
  if (outcome != Ring::Outcome::claimed) tasks_.free_record(index);
  return outcome;
}

Message QueueState::remove_task(std::uint32_t index, IncomingMessage& incoming) {
  TaskState& state = ring_.body().tasks;
  const std::uint32_t attempts = tasks_.record(index).word.load().attempts();
  std::string report;
  if (attempts >= state.max_attempts) {
    report = cat("a task of queue ", quote(name_), " was taken ", attempts,
                 attempts == 1 ? " time" : " times", ", and its taker died or failed each time");
    // The report comes before the removal, so that a death repeats it rather than loses it.
    print_error("gives up a task", report.c_str());
    state.failed.fetch_add(1);
  }
  tasks_.set(index, TaskWord(TaskWord::State::releasing, 0, member_.self()));
  incoming.take(tasks_.record(index).message);
  tasks_.free_record(index);
  if (report.empty()) return incoming.decode();
  throw TaskError(report, incoming.decode());
}

std::optional<LeasedMessage> QueueState::take(Timeout timeout) {
  return run_with_timeout(member_, timeout, [&](const Context& context) {
    std::optional<LeasedMessage> taken;
    std::uint32_t index = 0;
    bool slept = false;
    if (!wait_to_receive(timeout, slept, [&] { return claim_task(context, index); })) return taken;
    if (slept) ring_.body().readable.notify_next();

    const TaskRecord& record = tasks_.record(index);
    const TaskWord word = record.word.load();
    TaskLease lease{index, word.attempts(), context.self.bits()};
    if (word.state() == TaskWord::State::returning) {
      if (lease.attempt >= ring_.body().tasks.max_attempts) {
        IncomingMessage incoming(member_);
        remove_task(index, incoming);  // This throws `TaskError`.
      }
      tasks_.set(index, TaskWord(TaskWord::State::running, ++lease.attempt, context.self));
    }
    try {
      std::optional<Message> message =
          copy_message(member_, context, record.message, tasks_.holder(index));
      if (context.region.is_guarded()) {
        message = guard_message(context.region, ring_.object_id(), std::move(message));
      }
      taken.emplace(LeasedMessage{lease, std::move(message).value()});
    } catch (...) {
      abandon(lease, lease.attempt - 1);
      throw;
    }
    return taken;
  });
}

void QueueState::finish(TaskLease lease) noexcept {
  if (lease.taker == member_.self().bits()) tasks_.finish(member_.self(), lease.record);
}

void QueueState::abandon(TaskLease lease, std::uint32_t attempts) noexcept {
  if (lease.taker == member_.self().bits()) tasks_.put_back(lease.record, attempts);
}

}  // namespace tensorlease::detail
