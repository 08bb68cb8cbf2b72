// SPDX-License-Identifier: Apache-2.0
// The steps of the protocol of tasks, which task_table.hpp describes.
#include "queue/task_table.hpp"

#include <unistd.h>

#include <bit>
#include <bitset>
#include <cstring>
#include <ctime>
#include <vector>

#include "tensorlease/core/named_object.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/queue.hpp"

// A record's word is sequentially consistent. Storing it passes the record's other fields on to
// whoever loads it, and both `EventCount` and the race with a close need the store to be seen
// before a later load.

namespace tensorlease::detail {

namespace {

using State = TaskWord::State;

static_assert(TaskTable::max_records == Queue::max_tasks);

constexpr std::uint32_t segment_of(std::uint32_t index) noexcept {
  return std::bit_width(index / TaskTable::first_segment + 1) - 1;
}
constexpr std::uint32_t records_in(std::uint32_t segment) noexcept {
  return TaskTable::first_segment << segment;
}
constexpr std::uint32_t index_in_segment(std::uint32_t index) noexcept {
  return index + TaskTable::first_segment - records_in(segment_of(index));
}

// Changes the first record from `start` on that is in the state `from`, and returns its index.
std::optional<std::uint32_t> claim(const TaskTable& table, std::uint32_t start, State from,
                                   State to, HoldWord self) noexcept {
  const std::uint32_t size = table.size();
  for (std::uint32_t step = 0, index = start; step < size; ++step, ++index) {
    if (index >= size) index = 0;
    std::atomic<TaskWord>& word = table.record(index).word;
    for (TaskWord seen = word.load(); seen.state() == from;) {
      critical_window();
      if (word.compare_exchange_strong(seen, TaskWord(to, seen.attempts(), self))) return index;
    }
  }
  return std::nullopt;
}

}  // namespace

TaskRecord& TaskTable::record(std::uint32_t index) const noexcept {
  std::byte* segment = ring_.region().base() + state_.segments[segment_of(index)].offset;
  return reinterpret_cast<TaskRecord*>(segment)[index_in_segment(index)];
}

HoldWord TaskTable::holder(std::uint32_t index) const noexcept {
  return {HoldWord::Kind::message, ring_.object_id(),
          state_.segments[segment_of(index)].first_serial + index_in_segment(index)};
}

void TaskTable::grow(Member& member, const Context& context, std::uint32_t seen_size) const {
  if (seen_size == max_records) {
    throw LimitError(cat(max_records, " of its tasks are unfinished, which is the limit"));
  }
  const Region& region = ring_.region();
  const std::uint32_t added = records_in(segment_of(seen_size));
  const Storage storage = member.allocate(context, added * sizeof(TaskRecord));
  std::memset(storage.data(), 0, added * sizeof(TaskRecord));

  Transaction transaction(context);
  if (size() != seen_size) return;
  attach_to_object(transaction, storage, ring_.object_id());
  TaskState::Segment& segment = state_.segments[segment_of(seen_size)];
  segment.offset.overwrite(region.offset_of(storage.data()));
  segment.first_serial.overwrite(region.objects[ring_.object_id()].next_serial.fetch_add(added));
  transaction.commit_and_publish(state_.records, seen_size + added);
}

std::optional<std::uint32_t> TaskTable::reserve(HoldWord self, std::uint32_t start) const noexcept {
  return claim(*this, start, State::free, State::reserved, self);
}

std::optional<std::uint32_t> TaskTable::claim_waiting(HoldWord self,
                                                      std::uint32_t start) const noexcept {
  return claim(*this, start, State::waiting, State::returning, self);
}

void TaskTable::set(std::uint32_t index, TaskWord word) const noexcept {
  critical_window();
  record(index).word.store(word);
  critical_window();
}

// A repair may repeat this step, since each hold is either the cell's or the record's.
void TaskTable::copy_from(const Ring::Claim& cell, std::uint32_t index) const noexcept {
  const Region& region = ring_.region();
  MessageBytes& message = record(index).message;
  message = cell.cell->message;
  const HoldList holds(region, message, HoldList::holder_of(region, message));
  for (std::uint32_t hold = 0; hold < holds.size(); ++hold) {
    critical_window();
    holds[hold].hand_over(holder(index));
  }
}

bool TaskTable::take_from(HoldWord self, std::uint32_t index,
                          const Ring::Claim& cell) const noexcept {
  record(index).position.overwrite(cell.position);
  critical_window();
  Stamp full(cell.lap, Stamp::State::full);
  if (!cell.cell->stamp.compare_exchange_strong(full, Stamp::leased(cell.lap, index))) return false;
  copy_from(cell, index);
  set(index, TaskWord(State::running, 1, self));
  ring_.free_cell(cell);
  ring_.advance_head(cell);
  return true;
}

void TaskTable::announce_return() const noexcept {
  state_.returns.fetch_add(1);
  ring_.body().readable.notify();
}

void TaskTable::put_back(std::uint32_t index, std::uint32_t attempts) const noexcept {
  set(index, TaskWord(State::waiting, attempts));
  announce_return();
}

void TaskTable::finish(HoldWord self, std::uint32_t index) const noexcept {
  set(index, TaskWord(State::releasing, 0, self));
  const HoldList holds(ring_.region(), record(index).message, holder(index));
  for (std::uint32_t hold = 0; hold < holds.size(); ++hold) {
    holds[hold].release();
    critical_window();
  }
  free_record(index);
}

void TaskTable::free_record(std::uint32_t index) const noexcept {
  set(index, TaskWord());
  // The receivers of a closed queue may be waiting only for this record.
  if (ring_.body().closed.load() != 0) ring_.body().readable.notify_all();
}

// The position may be left from an earlier task, but that task's cell was emptied.
std::optional<Ring::Claim> TaskTable::leased_cell(std::uint32_t index) const noexcept {
  const Ring::Claim cell = ring_.locate(record(index).position);
  if (cell.cell->stamp.load() != Stamp::leased(cell.lap, index)) return std::nullopt;
  return cell;
}

// `dead` was read before its member was probed, so the CAS cannot take a live member's record.
void TaskTable::take_over(HoldWord self, std::uint32_t index, TaskWord dead) const noexcept {
  const State state = dead.state() == State::running ? State::returning : dead.state();
  critical_window();
  if (!record(index).word.compare_exchange_strong(dead, TaskWord(state, dead.attempts(), self))) {
    return;
  }
  const std::optional<Ring::Claim> cell = leased_cell(index);
  if (state != State::returning && !cell) {
    release_all(ring_.region(), holder(index));
    return free_record(index);
  }
  if (cell && state == State::reserved) {
    copy_from(*cell, index);
    set(index, TaskWord(State::returning, 0, self));
  }
  if (cell) ring_.free_cell(*cell);
  put_back(index, dead.attempts());
}

// A member in quarantine keeps its tasks, since its work on a device may still be using them.
void TaskTable::repair(HoldWord self, std::uint32_t index) const noexcept {
  const TaskWord word = record(index).word.load();
  if (!word.has_member()) return;
  const Region& region = ring_.region();
  const HoldWord member = member_with_id(region, word.member_id());
  if (word.names(member) && !(reap_if_dead(region, member) && is_reaped(region, member))) return;
  take_over(self, index, word);
}

void TaskTable::repair_all(HoldWord self) const noexcept {
  std::bitset<max_members> is_alive;
  is_alive[self.id()] = true;
  bool some_wait = false;
  for (std::uint32_t index = 0, count = size(); index < count; ++index) {
    const TaskWord word = record(index).word.load();
    some_wait |= word.state() == State::waiting;
    if (!word.has_member()) continue;
    const std::uint32_t id = word.member_id();
    if (is_alive[id] && word.names(member_with_id(ring_.region(), id))) continue;
    repair(self, index);
    is_alive[id] = record(index).word.load() == word;
  }
  // The member that put a task back may have died before it announced that.
  if (some_wait) announce_return();
}

void TaskTable::repair_if_due(HoldWord self) const noexcept {
  // A large table takes longer to search, so it is searched less often.
  const std::int64_t period_ms = 20 + size() / 256;
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const auto now =
      static_cast<std::uint32_t>((time.tv_sec * 1000 + time.tv_nsec / 1'000'000) / period_ms);
  // Relaxed: the word guards no data.
  if (state_.last_repair.load(std::memory_order_relaxed) != now &&
      state_.last_repair.exchange(now, std::memory_order_relaxed) != now) {
    repair_all(self);
  }
}

bool TaskTable::keeps_stream_open(HoldWord self) const noexcept {
  bool has_own = false;
  bool in_use = false;
  for (std::uint32_t index = 0, count = size(); index < count; ++index) {
    const TaskWord word = record(index).word.load();
    has_own |= word.state() == State::running && word.names(self);
    in_use |= word.state() != State::free;
  }
  if (!has_own) return in_use;
  repair_all(self);
  return count_waiting() != 0;
}

std::uint32_t TaskTable::count_waiting() const noexcept {
  std::uint32_t waiting = 0;
  for (std::uint32_t index = 0, count = size(); index < count; ++index) {
    waiting += record(index).word.load().state() == State::waiting ? 1 : 0;
  }
  return waiting;
}

// The queue may end meanwhile. Reading through the descriptor cannot commit a page that has gone.
void TaskTable::add_to(QueueStats& stats) const {
  stats.failed = state_.failed.load();
  for (std::uint32_t segment = 0; segment < segment_of(std::min(size(), max_records)); ++segment) {
    std::vector<TaskRecord> copies(records_in(segment));
    if (pread(ring_.region().fd(), copies.data(), copies.size() * sizeof(TaskRecord),
              static_cast<off_t>(state_.segments[segment].offset)) < 0) {
      return;
    }
    for (const TaskRecord& copy : copies) {
      const State state = copy.word.load().state();
      if (state == State::waiting) ++stats.depth;
      if (state == State::running) ++stats.taken;
    }
  }
}

}  // namespace tensorlease::detail
