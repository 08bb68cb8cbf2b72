// SPDX-License-Identifier: Apache-2.0
// The steps of a queue's protocol, which ring.hpp describes.
#include "queue/ring.hpp"

#include "queue/task_table.hpp"
#include "tensorlease/core/named_object.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/queue.hpp"

// Stamps are sequentially consistent. Storing a stamp tells whoever loads it that the cell's
// message is written, or has been read. Also, both `EventCount` and the race between a send and a
// close need a store to be seen before a later load.

namespace tensorlease::detail {

namespace {

using State = Stamp::State;

constexpr int level_shift = 59;
// A repair looks at every cell of a queue that has no more than this many cells.
constexpr std::uint64_t always_scanned = 128;

constexpr std::uint32_t level_of(std::uint64_t position) noexcept {
  return static_cast<std::uint32_t>(position >> level_shift);
}
constexpr std::uint64_t index_of(std::uint64_t position) noexcept {
  return position & ((std::uint64_t{1} << level_shift) - 1);
}
constexpr std::uint64_t start_of(std::uint32_t level) noexcept {
  return std::uint64_t{level} << level_shift;
}

// Returns how many laps the stamp is ahead of `lap`.
constexpr std::int32_t laps_ahead(Stamp stamp, std::uint32_t lap) noexcept {
  return static_cast<std::int32_t>(stamp.lap() - lap);
}

}  // namespace

Ring::Ring(const Region& region, std::uint32_t object_id) noexcept
    : region_(region),
      object_id_(object_id),
      body_(*reinterpret_cast<QueueBody*>(region.objects[object_id].body.data())) {}

void Ring::format_cells(std::byte* cells, std::uint64_t count) noexcept {
  for (Cell& cell : std::span(reinterpret_cast<Cell*>(cells), count)) {
    // Relaxed: the cold lock publishes the cells.
    cell.stamp.store(Stamp(), std::memory_order_relaxed);
  }
}

void Ring::format_body(std::uint64_t cells_offset) const noexcept {
  body_.closed.store(0);
  body_.tail.store(0);
  body_.head.store(0);
  body_.readable.format(region_);
  body_.writable.format(region_);
  body_.tasks.records.store(0);
  body_.tasks.returns.store(0);
  body_.tasks.failed.store(0);
  for (Level& level : body_.levels) level.offset.store(0);
  body_.levels[0].first_serial.overwrite(
      region_.objects[object_id_].next_serial.fetch_add(body_.cells));
  body_.levels[0].messages_before.overwrite(0);
  body_.levels[0].offset.store(cells_offset);
}

Ring::Claim Ring::locate(std::uint64_t position) const noexcept {
  const Level& level = body_.levels[level_of(position)];
  const std::uint64_t cells = cells_in(level_of(position));
  const std::uint64_t cell = index_of(position) % cells;
  return {reinterpret_cast<Cell*>(region_.base() + level.offset.load()) + cell, position,
          static_cast<std::uint32_t>(index_of(position) / cells),
          HoldWord(HoldWord::Kind::message, object_id_, level.first_serial + cell)};
}

// Moves the head or the tail past a cell that is taken, unless another member has moved it.
void Ring::advance_past(std::atomic<std::uint64_t>& end, std::uint64_t position,
                        Stamp stamp) const noexcept {
  std::uint64_t next = position + 1;
  if (stamp.state() == State::moved && stamp.lap() == locate(position).lap) {
    const std::uint32_t level = level_of(position);
    body_.levels[level + 1].messages_before.overwrite(body_.levels[level].messages_before +
                                                      index_of(position));
    next = start_of(level + 1);
  }
  end.compare_exchange_strong(position, next);
}

Ring::Outcome Ring::claim_to_write(HoldWord self, Claim& claim) const noexcept {
  while (true) {
    claim = locate(body_.tail.load());
    Stamp stamp = claim.cell->stamp.load();
    if (laps_ahead(stamp, claim.lap) < 0) {
      if (!stamp.is_busy()) return Outcome::none;
      if (!spin_or_repair(self, claim, stamp)) return Outcome::busy;
      continue;
    }
    if (stamp != Stamp(claim.lap, State::empty)) {
      advance_past(body_.tail, claim.position, stamp);
      continue;
    }
    if (body_.unbounded != 0) {
      const Claim following = locate(claim.position + 1);
      if (const Stamp ahead = following.cell->stamp.load(); laps_ahead(ahead, following.lap) < 0) {
        // A cell that a dead member left busy is repaired, rather than doubling the queue.
        if (ahead.is_busy() && spin_or_repair(self, following, ahead)) continue;
        const std::uint32_t next = level_of(claim.position) + 1;
        if (next == QueueBody::max_levels || body_.levels[next].offset.load() == 0) {
          return Outcome::needs_level;
        }
        claim.cell->stamp.compare_exchange_strong(stamp, Stamp(claim.lap, State::moved));
        continue;
      }
    }
    critical_window();
    if (claim.cell->stamp.compare_exchange_strong(stamp, Stamp(claim.lap, State::writing, self))) {
      return Outcome::claimed;
    }
  }
}

void Ring::publish(const Claim& claim) const noexcept {
  critical_window();
  claim.cell->stamp.store(Stamp(claim.lap, State::full));
  critical_window();
  body_.readable.notify();
  advance_past(body_.tail, claim.position, Stamp());
  // The next cell was last written by a receiver. Fetching it now spares the next send that wait.
  __builtin_prefetch(claim.cell + 1);
}

Ring::Outcome Ring::find_message(HoldWord self, Claim& claim) const noexcept {
  while (true) {
    claim = locate(body_.head.load());
    const Stamp stamp = claim.cell->stamp.load();
    if (stamp == Stamp(claim.lap, State::full)) return Outcome::claimed;
    if (stamp == Stamp(claim.lap, State::empty) || laps_ahead(stamp, claim.lap) < 0)
      return Outcome::none;
    if (stamp.lap() != claim.lap || stamp.state() != State::writing) {
      advance_past(body_.head, claim.position, stamp);
    } else if (!spin_or_repair(self, claim, stamp)) {
      return Outcome::busy;
    }
  }
}

Ring::Outcome Ring::claim_to_read(HoldWord self, Claim& claim) const noexcept {
  while (true) {
    const Outcome outcome = find_message(self, claim);
    if (outcome != Outcome::claimed) return outcome;
    critical_window();
    Stamp full(claim.lap, State::full);
    if (claim.cell->stamp.compare_exchange_strong(full, Stamp(claim.lap, State::reading, self))) {
      return outcome;
    }
  }
}

void Ring::free_cell(const Claim& claim) const noexcept {
  critical_window();
  claim.cell->stamp.store(Stamp(claim.lap + 1, State::empty));
  critical_window();
  body_.writable.notify();
}

void Ring::advance_head(const Claim& claim) const noexcept {
  advance_past(body_.head, claim.position, Stamp());
}

bool Ring::is_drained(HoldWord self) const noexcept {
  Claim next;
  return find_message(self, next) == Outcome::none;
}

bool Ring::has_message(HoldWord self) const noexcept {
  Claim next;
  return find_message(self, next) == Outcome::claimed;
}

bool Ring::has_room(HoldWord self) const noexcept {
  const Claim next = locate(body_.tail.load());
  const Stamp stamp = next.cell->stamp.load();
  return laps_ahead(stamp, next.lap) >= 0 || (stamp.is_busy() && spin_or_repair(self, next, stamp));
}

// Spins briefly on a busy cell, and then repairs the cell if its member is dead. Returns whether
// the stamp has changed.
bool Ring::spin_or_repair(HoldWord self, const Claim& at, Stamp stamp) const noexcept {
  for (int spin = 0; spin < busy_spins; ++spin) {
    spin_pause();
    if (at.cell->stamp.load() != stamp) return true;
  }
  return repair(self, at, stamp);
}

// Empties a busy cell, or returns false if the cell's member is alive. The stamp was read before
// the probe, and the CAS fails if the stamp has changed since. So the cell cannot be taken from a
// live member that came later.
bool Ring::repair(HoldWord self, Claim at, Stamp stamp) const noexcept {
  if (stamp.state() == State::leased) {
    TaskTable(*this).repair(self, stamp.task_record());
    return at.cell->stamp.load() != stamp;
  }
  const HoldWord member = member_with_id(region_, stamp.member_id());
  if (stamp == Stamp(stamp.lap(), stamp.state(), member) && member &&
      !reap_if_dead(region_, member)) {
    return false;
  }
  critical_window();
  if (at.cell->stamp.compare_exchange_strong(stamp, Stamp(stamp.lap(), State::reading, self))) {
    critical_window();
    release_all(region_, at.holder);
    at.lap = stamp.lap();
    free_cell(at);
    body_.readable.notify();
  }
  return true;
}

void Ring::repair_if_busy(HoldWord self, std::uint64_t position) const noexcept {
  const Claim at = locate(position);
  const Stamp stamp = at.cell->stamp.load();
  if (stamp.is_busy()) static_cast<void>(repair(self, at, stamp));
}

std::uint32_t Ring::count_levels() const noexcept {
  std::uint32_t count = 0;
  while (count < QueueBody::max_levels && body_.levels[count].offset.load() != 0) ++count;
  return count;
}

// A dead member's holds do not move, so one pass over the slots finds all of that member's cells
// that have holds.
void Ring::repair_cells_with_holds(HoldWord self, std::uint32_t levels) const noexcept {
  for_each_hold_word(region_, [&](const SharedWord& shared) {
    const HoldWord word = shared.load();
    if (word.kind() != HoldWord::Kind::message || word.id() != object_id_) return;
    for (std::uint32_t level = 0; level < levels; ++level) {
      const std::uint64_t index = word.serial() - body_.levels[level].first_serial;
      if (index < cells_in(level)) return repair_if_busy(self, start_of(level) + index);
    }
  });
}

void Ring::repair_all(HoldWord self) const noexcept {
  const std::uint32_t levels = count_levels();
  const std::uint64_t cells = cells_in(levels) - cells_in(0);
  if (cells > std::uint64_t{region_.slots.used()} + region_.overflow.used() + always_scanned) {
    repair_if_busy(self, body_.head.load());
    repair_if_busy(self, body_.tail.load());
    return repair_cells_with_holds(self, levels);
  }
  for (std::uint32_t level = 0; level < levels; ++level) {
    for (std::uint64_t index = 0; index < cells_in(level); ++index) {
      repair_if_busy(self, start_of(level) + index);
    }
  }
}

void Ring::add_level(Member& member, const Context& context, std::uint64_t position) const {
  const std::uint32_t next = level_of(position) + 1;
  if (next == QueueBody::max_levels) {
    throw LimitError(cat("more than ", Queue::max_capacity, " messages wait, which is the limit"));
  }
  const std::uint64_t cells = cells_in(next);
  const Storage storage = member.allocate(context, cells * sizeof(Cell));
  format_cells(storage.data(), cells);

  Transaction transaction(context);
  Level& level = body_.levels[next];
  if (level.offset.load() != 0) return;
  attach_to_object(transaction, storage, object_id_);
  level.first_serial.overwrite(region_.objects[object_id_].next_serial.fetch_add(cells));
  transaction.commit_and_publish(level.offset, region_.offset_of(storage.data()));
}

QueueStats Ring::stats() const noexcept {
  const auto messages_before = [this](std::uint64_t position) {
    return body_.levels[level_of(position)].messages_before + index_of(position);
  };
  QueueStats stats;
  stats.capacity = body_.unbounded != 0 ? Queue::unbounded : body_.cells.get();
  stats.closed = body_.closed.load() != 0;
  // The tail moves just after a message is visible, so the head can be ahead of the tail.
  stats.received = messages_before(body_.head.load());
  stats.sent = std::max(messages_before(body_.tail.load()), stats.received);
  stats.depth = std::min(stats.sent - stats.received, stats.capacity);
  return stats;
}

}  // namespace tensorlease::detail
