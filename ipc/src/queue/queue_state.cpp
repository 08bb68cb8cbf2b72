// SPDX-License-Identifier: Apache-2.0
// Opens a queue, sends and receives with waiting, and defines the queues' `ChannelKind`.
#include "queue/queue_state.hpp"

#include <cstring>

#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/stats_fields.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::size_t default_capacity = 64;
constexpr std::size_t default_attempts = 3;
constexpr std::size_t most_attempts = 65'535;
static_assert(Queue::unbounded == no_limit);
constexpr std::uint32_t first_unbounded_level = 32;
static_assert(first_unbounded_level << (QueueBody::max_levels - 1) == Queue::max_capacity);

void check_range(const QueueOptions& options) {
  const std::size_t capacity = options.capacity.value_or(default_capacity);
  if (capacity == 0 || (capacity > Queue::max_capacity && capacity != Queue::unbounded)) {
    throw InvalidArgument(cat("the capacity is ", capacity, ", but must be from 1 to ",
                              Queue::max_capacity, ", or unbounded"));
  }
  check_senders(options.senders, options.restart_timeout);
  const std::size_t attempts = options.max_attempts.value_or(default_attempts);
  if (attempts == 0 || attempts > most_attempts) {
    throw InvalidArgument(
        cat("max_attempts is ", attempts, ", but must be from 1 to ", most_attempts));
  }
}

void repair(Transaction& transaction, std::uint32_t object_id) {
  const Ring ring(transaction.region, object_id);
  ring.repair_all(transaction.self);
  TaskTable(ring).repair_all(transaction.self);
}

std::optional<QueueStats> read_stats(const Region& region, std::uint32_t object_id) {
  const Ring ring(region, object_id);
  QueueStats stats = ring.stats();
  TaskTable(ring).add_to(stats);
  return stats;
}

}  // namespace

constinit const ChannelKind<QueueStats> queue_kind{.id = ObjectKind{2},
                                                   .noun = "queue",
                                                   .list = &Stats::queues,
                                                   .repair = repair,
                                                   .read_stats = read_stats};

OpenObject open_queue(Member& member, std::string_view name, const QueueOptions& options) {
  check_range(options);
  const Region& region = member.region();
  const bool unbounded = options.capacity == Queue::unbounded;
  const auto cells = static_cast<std::uint32_t>(
      unbounded ? first_unbounded_level : options.capacity.value_or(default_capacity));
  const auto senders = static_cast<std::uint32_t>(options.senders.value_or(0));
  const bool temporary = options.temporary.value_or(false);

  const auto format_control = [&](std::byte* control) {
    Ring::format_cells(control, cells);
    std::memset(control + cells * sizeof(Cell), 0, senders * sizeof(SharedWord));
  };
  const auto format_body = [&](std::uint32_t object_id, std::uint64_t control_offset) {
    const Ring ring(region, object_id);
    ring.body().cells.overwrite(cells);
    ring.body().unbounded.overwrite(unbounded ? 1 : 0);
    ring.body().senders.overwrite(senders);
    ring.body().temporary.overwrite(temporary ? 1 : 0);
    ring.body().restart.format(options.restart_timeout.value_or(Timeout{0}));
    ring.body().tasks.max_attempts.overwrite(
        static_cast<std::uint32_t>(options.max_attempts.value_or(default_attempts)));
    ring.format_body(region.offset_of(region.heap) + control_offset);
  };
  const ObjectSpec spec{cells * sizeof(Cell) + senders * sizeof(SharedWord), !temporary,
                        format_control, format_body};
  OpenObject object = open_object(member, member.context(), queue_kind.id, name, spec);
  const Ring ring(region, object.id);
  check_same_stream_options(options, ring.stats().capacity, ring.body().senders,
                            ring.body().temporary != 0, ring.body().restart.timeout);
  if (const std::size_t attempts = ring.body().tasks.max_attempts;
      options.max_attempts && *options.max_attempts != attempts) {
    throw InvalidArgument(
        cat("it exists with max_attempts ", attempts, ", not ", *options.max_attempts));
  }
  return object;
}

QueueState::QueueState(Member& member, OpenObject object)
    : member_(member),
      control_storage_(std::move(object.control)),
      ring_(member.region(), object.id),
      end_(member, {ring_.body().closed, senders(), ring_.body().restart, ring_.body().readable,
                    ring_.body().writable}),
      name_(read_text(member.region().objects[object.id].name)) {}

bool QueueState::send(const Message& message, Timeout timeout) {
  return run_with_timeout(member_, timeout, [&](const Context& context) {
    end_.check_open();
    OutgoingMessage outgoing(member_, context, message);
    end_.count_as_sender(context.self);
    return place(context, outgoing);
  });
}

bool QueueState::place(const Context& context, OutgoingMessage& outgoing) {
  const HoldWord self = context.self;
  Ring::Claim claim;
  bool slept = false;
  const auto try_claim = [&] {
    end_.check_open();
    Ring::Outcome outcome{};
    while ((outcome = ring_.claim_to_write(self, claim)) == Ring::Outcome::needs_level) {
      ring_.add_level(member_, context, claim.position);
    }
    return outcome == Ring::Outcome::claimed;
  };
  if (!try_claim() &&
      !waiter_.wait(ring_.body().writable, CallDeadline::left(), slept, try_claim)) {
    return false;
  }

  // A receiver reads the closed flag and then the stamp, while a sender writes the stamp and then
  // reads the flag. So either the receiver waits for this cell, or the send fails.
  critical_window();
  if (end_.is_marked_closed()) {
    ring_.free_cell(claim);
    ring_.body().readable.notify();
    end_.check_open();
  }
  outgoing.place(claim.cell->message, claim.holder);
  ring_.publish(claim);
  if (slept) ring_.body().writable.notify_next();
  return true;
}

std::optional<Message> QueueState::receive(Timeout timeout) {
  member_.check_joined();
  const HoldWord self = member_.self();
  IncomingMessage incoming(member_);
  std::optional<Message> returned;
  std::optional<std::uint32_t> task;
  Ring::Claim claim;
  bool slept = false;
  const auto try_claim = [&] {
    if (returned_.is_pending()) returned = returned_.pop();
    if (!returned && tasks_.size() != 0) task = claim_returned_task(self);
    return returned || task ? Ring::Outcome::claimed : ring_.claim_to_read(self, claim);
  };
  if (!wait_to_receive(timeout, slept, try_claim)) return std::nullopt;
  if (returned) return returned;
  if (task) {
    if (slept) ring_.body().readable.notify_next();
    return remove_task(*task, incoming);
  }

  incoming.take(claim.cell->message);
  ring_.free_cell(claim);
  ring_.advance_head(claim);
  if (slept) ring_.body().readable.notify_next();
  return incoming.decode();
}

bool QueueState::ended() {
  member_.check_joined();
  const HoldWord self = member_.self();
  if (returned_.size() != 0 || !end_.is_closed(true) || !ring_.is_drained(self)) return false;
  // The table comes after the ring, since a record is reserved before its message leaves the ring.
  tasks_.repair_if_due(self);
  return !tasks_.keeps_stream_open(self);
}

std::size_t QueueState::size() const noexcept {
  if (tasks_.size() != 0 && member_.self()) tasks_.repair_if_due(member_.self());
  return stats().depth + returned_.size() + tasks_.count_waiting();
}

bool QueueState::can_receive() {
  return returned_.size() != 0 || ring_.has_message(member_.self()) || has_returned_task() ||
         (end_.is_closed(false) && ended());
}

bool QueueState::can_send() { return end_.is_marked_closed() || ring_.has_room(member_.self()); }

void QueueState::give_back(Message message) {
  returned_.push(std::move(message));
  ring_.body().readable.notify_all();
}

void QueueState::send_again() noexcept {
  const Uninterruptible cannot_throw;
  while (const std::optional<Message> message = returned_.pop()) {
    // After an error, the message is lost, as if its receiver had died.
    ignore_errors([&] {
      run_with_timeout(member_, shortest_lock_wait, [&](const Context& context) {
        OutgoingMessage outgoing(member_, context, *message);
        return place(context, outgoing);
      });
    });
  }
}

std::span<SharedWord> QueueState::senders() const noexcept {
  std::byte* after_cells =
      StorageAccess::local(control_storage_)->data + ring_.body().cells * sizeof(Cell);
  return {reinterpret_cast<SharedWord*>(after_cells), ring_.body().senders.get()};
}

}  // namespace tensorlease::detail
