// SPDX-License-Identifier: Apache-2.0
#include "topic/log.hpp"

#include <unistd.h>

#include <cstring>
#include <vector>

#include "tensorlease/core/text.hpp"

// Everything here is sequentially consistent. Members that each store and then read the others'
// words (two subscribers, a subscriber and a sender, a sender and a closer) rely on at least one of
// them seeing both stores.

namespace tensorlease::detail {

namespace {

using Kind = HoldWord::Kind;

// What is left above this serves the queues and scopes that have the named object later.
constexpr std::uint64_t last_serial = (std::uint64_t{1} << HoldWord::serial_bits) / 8 * 7;

std::uint64_t seats_offset(std::uint32_t cells) noexcept { return cells * sizeof(SharedMessage); }

}  // namespace

Log::Log(const Region& region, std::uint32_t object) noexcept
    : region_(region),
      id_(object),
      object_(region.objects[object]),
      body_(*reinterpret_cast<LogBody*>(object_.body.data())) {}

ObjectSpec Log::recipe(const Region& region, const LogShape& shape) {
  const std::uint64_t words = shape.seats * sizeof(Seat) + shape.senders * sizeof(SharedWord);
  const auto format_body = [&region, shape](std::uint32_t object, std::uint64_t control_offset) {
    const Log log(region, object);
    LogBody& body = log.body_;
    body.policy.overwrite(shape.policy);
    body.temporary.overwrite(shape.temporary);
    body.cells.overwrite(shape.cells);
    body.seats.overwrite(shape.seats);
    body.senders.overwrite(shape.senders);
    body.control.overwrite(region.offset_of(region.heap) + control_offset);
    body.first_serial.overwrite(log.object_.next_serial.load());
    body.first_version.overwrite(region.header->highest_removed_version.load() + 1);
    body.closed.store(0);
    body.seats_used.store(0);
    body.writer.store(HoldWord());
    body.tail.store(0);
    log.object_.floor.store(body.first_serial);
  };
  return {.control_size = seats_offset(shape.cells) + words,
          .format_control =
              [shape, words](std::byte* control) {
                std::memset(control + seats_offset(shape.cells), 0, words);
              },
          .format_body = format_body};
}

SharedMessage& Log::cell_of(std::uint64_t number) const noexcept {
  return reinterpret_cast<SharedMessage*>(region_.base() + body_.control)[number % body_.cells];
}

Seat* Log::seats() const noexcept {
  return reinterpret_cast<Seat*>(region_.base() + body_.control + seats_offset(body_.cells));
}

std::span<SharedWord> Log::senders() const noexcept {
  return {reinterpret_cast<SharedWord*>(seats() + body_.seats), body_.senders.get()};
}

bool Log::try_lock(HoldWord self) const noexcept {
  HoldWord writer;
  for (int spin = 0; spin < busy_spins; ++spin) {
    writer = body_.writer.load();
    if (!writer && body_.writer.compare_exchange_strong(writer, self)) return true;
    spin_pause();
  }
  return take_over(writer, self);
}

bool Log::take_over(HoldWord writer, HoldWord self) const noexcept {
  if (!reap_if_dead(region_, writer)) return false;
  critical_window();
  if (!body_.writer.compare_exchange_strong(writer, self)) return false;
  critical_window();
  release_all(region_, holder_of(body_.tail.load()));
  return true;
}

void Log::unlock() const noexcept {
  critical_window();
  body_.writer.store(HoldWord());
  critical_window();
  release();
  body_.readable.notify_all();
  body_.unlocked.notify_all();
}

bool Log::settle(HoldWord self) const noexcept {
  HoldWord writer;
  for (int spin = 0; spin < busy_spins; ++spin) {
    writer = body_.writer.load();
    if (!writer) return true;
    spin_pause();
  }
  if (!take_over(writer, self)) return false;
  unlock();
  return true;
}

bool Log::has_room() const noexcept {
  // The tail is read first, so that a head which has passed that value still means room.
  const auto fits = [this] {
    const std::uint64_t tail = body_.tail.load();
    return tail < head() + body_.cells;
  };
  if (fits()) return true;
  release();
  return fits();
}

std::uint64_t Log::append(OutgoingMessage& encoded) const {
  const std::uint64_t number = body_.tail.load();
  const HoldWord holder = holder_of(number);
  if (holder.serial() >= last_serial) {
    throw LimitError(cat("it has reached the limit of ", last_serial, " messages"));
  }
  // Should the named object end, its floor rises to this.
  object_.next_serial.store(holder.serial() + 1);
  encoded.place(cell_of(number), holder);
  critical_window();
  body_.tail.store(number + 1);
  return number;
}

bool Log::clear() const noexcept {
  const std::uint64_t latest = version();
  if (latest == 0) return false;
  raise_to(region_.header->highest_removed_version, latest);
  critical_window();
  raise_head(body_.tail.load());
  return true;
}

std::optional<std::uint64_t> Log::next(std::uint64_t cursor) const noexcept {
  // The head is read first. Read second, it could have passed the tail seen before a replacement.
  const std::uint64_t first = keeps_latest() ? std::max(cursor, head()) : cursor;
  const std::uint64_t tail = body_.tail.load();
  if (first >= tail) return std::nullopt;
  return keeps_latest() ? tail - 1 : first;
}

std::optional<Message> Log::read(Member& member, const Context& context,
                                 std::uint64_t number) const {
  return copy_message(member, context, cell_of(number), holder_of(number));
}

std::uint64_t Log::unread(std::uint64_t cursor) const noexcept {
  const std::optional<std::uint64_t> first = next(cursor);
  return first ? std::min(body_.tail.load() - *first, capacity()) : 0;
}

// The tail is read before the seats. A subscriber that this scan misses reads it later, and so
// starts no lower.
void Log::release() const noexcept {
  std::uint64_t lowest = body_.tail.load();
  const std::uint64_t first = head();
  if (lowest <= first) return;
  if (keeps_latest()) return raise_head(lowest - 1);
  for (const Seat& seat : used_seats()) {
    if (!is_present(seat.owner.load())) continue;
    lowest = std::min(lowest, seat.cursor.load());
    if (lowest <= first) return;
  }
  critical_window();
  raise_head(lowest);
}

void Log::raise_head(std::uint64_t number) const noexcept {
  raise_to(object_.floor, body_.first_serial + number);
  critical_window();
  body_.writable.notify_all();
}

bool Log::is_present(HoldWord owner) const noexcept { return owner && !is_reaped(region_, owner); }

Seat* Log::take_seat(HoldWord self) const noexcept {
  for (std::uint32_t index = 0; index < body_.seats; ++index) {
    Seat& seat = seats()[index];
    HoldWord owner = seat.owner.load();
    if (is_present(owner)) continue;
    raise_to(body_.seats_used, index + 1);
    if (!seat.owner.compare_exchange_strong(owner, self.as(Kind::none))) continue;
    // Until it is set, the cursor is the last owner's, which is no higher.
    critical_window();
    seat.cursor.store(keeps_latest() ? 0 : body_.tail.load());
    critical_window();
    seat.owner.store(self);
    release();
    body_.writable.notify_all();
    return &seat;
  }
  return nullptr;
}

void Log::leave_seat(Seat& seat) const noexcept {
  seat.owner.store(HoldWord());
  critical_window();
  release();
}

void Log::evict_the_dead() const noexcept {
  for (Seat& seat : used_seats()) {
    HoldWord owner = seat.owner.load();
    // One in quarantine is not reaped yet, but has holds of its own on all that it was using.
    if (owner && reap_if_dead(region_, owner)) {
      seat.owner.compare_exchange_strong(owner, HoldWord());
    }
  }
  release();
}

std::size_t Log::count_subscribers() const noexcept {
  return std::ranges::count_if(used_seats(), [this](const Seat& seat) {
    const HoldWord owner = seat.owner.load();
    return owner.kind() == Kind::member && is_present(owner);
  });
}

std::uint64_t Log::version() const noexcept {
  const std::optional<std::uint64_t> latest = next(0);
  return latest ? version_of(*latest) : 0;
}

// The named object may end meanwhile, and its control storage be punched out or reused. So the
// seats are read from the file, where a hole is harmless, and nothing in them is trusted.
void Log::count(TopicStats& stats) const {
  stats.policy = keeps_latest() ? TopicPolicy::latest : TopicPolicy::wait;
  stats.capacity = capacity();
  stats.closed = body_.closed.load() != 0;
  stats.depth = unread(head());
  stats.sent = body_.tail.load();

  std::vector<Seat> copies(std::min(body_.seats_used.load(), max_members));
  const auto offset = static_cast<off_t>(body_.control + seats_offset(body_.cells));
  if (pread(region_.fd(), copies.data(), copies.size() * sizeof(Seat), offset) < 0) return;
  for (const Seat& seat : copies) {
    const HoldWord owner = seat.owner.load();
    if (owner.kind() == Kind::member && owner.id() < max_members && is_present(owner)) {
      stats.subscribers.push_back({region_.members[owner.id()].pid, unread(seat.cursor.load())});
    }
  }
}

}  // namespace tensorlease::detail
