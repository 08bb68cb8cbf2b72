// SPDX-License-Identifier: Apache-2.0
// The steps of a log's protocol, which log.hpp describes.
#include "topic/log.hpp"

#include <unistd.h>

#include <cstring>
#include <vector>

#include "channel/guarded_message.hpp"
#include "tensorlease/core/text.hpp"

// Every atomic access here is sequentially consistent. When two members each store a word and then
// read the other's word (two subscribers, a subscriber and a sender, a sender and a closer), at
// least one of them must see both stores.

namespace tensorlease::detail {

namespace {

using Kind = HoldWord::Kind;

std::uint64_t subscriber_slots_offset(std::uint32_t cells) noexcept {
  return cells * sizeof(SharedMessage);
}

}  // namespace

Log::Log(const Region& region, std::uint32_t object_id) noexcept
    : region_(region),
      object_id_(object_id),
      record_(region.objects[object_id]),
      body_(*reinterpret_cast<LogBody*>(record_.body.data())) {}

ObjectSpec Log::spec(const Region& region, const LogConfig& config) {
  const std::uint64_t words =
      config.max_subscribers * sizeof(SubscriberSlot) + config.senders * sizeof(SharedWord);
  const auto format_body = [&region, config](std::uint32_t object_id,
                                             std::uint64_t control_offset) {
    const Log log(region, object_id);
    LogBody& body = log.body_;
    body.policy.overwrite(config.policy);
    body.temporary.overwrite(config.temporary);
    body.cells.overwrite(config.cells);
    body.max_subscribers.overwrite(config.max_subscribers);
    body.senders.overwrite(config.senders);
    body.control_offset.overwrite(region.offset_of(region.heap) + control_offset);
    body.first_serial.overwrite(log.record_.next_serial.load());
    body.first_version.overwrite(region.header->highest_removed_version.load() + 1);
    body.closed.store(0);
    body.restart.format(config.restart_timeout);
    body.subscriber_slots_used.store(0);
    body.writer.store(HoldWord());
    body.tail.store(0);
    body.readable.format(region);
    body.writable.format(region);
    log.record_.floor.store(body.first_serial);
  };
  return {.control_size = subscriber_slots_offset(config.cells) + words,
          .format_control =
              [config, words](std::byte* control) {
                std::memset(control + subscriber_slots_offset(config.cells), 0, words);
              },
          .format_body = format_body};
}

void Log::repair(Transaction& transaction, std::uint32_t object_id) {
  const Log log(transaction.region, object_id);
  static_cast<void>(log.spin_or_repair(transaction.self));
  log.release();
}

SharedMessage& Log::cell_of(std::uint64_t number) const noexcept {
  return reinterpret_cast<SharedMessage*>(region_.base() +
                                          body_.control_offset)[number % body_.cells];
}

SubscriberSlot* Log::subscriber_slots() const noexcept {
  return reinterpret_cast<SubscriberSlot*>(region_.base() + body_.control_offset +
                                           subscriber_slots_offset(body_.cells));
}

std::span<SharedWord> Log::senders() const noexcept {
  return {reinterpret_cast<SharedWord*>(subscriber_slots() + body_.max_subscribers),
          body_.senders.get()};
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
  body_.writable.notify_bells();  // A sender's watch waits for the writer word too.
}

bool Log::spin_or_repair(HoldWord self) const noexcept {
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
  // The tail is read first, so that a head which has passed that tail still means that there is
  // room.
  const auto fits = [this] {
    const std::uint64_t tail = body_.tail.load();
    return tail < head() + body_.cells;
  };
  if (fits()) return true;
  release();
  return fits();
}

std::uint64_t Log::append(OutgoingMessage& outgoing) const {
  const std::uint64_t number = body_.tail.load();
  const HoldWord holder = holder_of(number);
  if (holder.serial() >= last_serial) {
    throw LimitError(cat("it has reached the limit of ", last_serial, " messages"));
  }
  // If the named object ends, its floor rises to this serial, which releases the message.
  record_.next_serial.store(holder.serial() + 1);
  outgoing.place(cell_of(number), holder);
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
  // The head is read first. If it were read second, a replacement could move it past the tail that
  // was read, and the log would seem empty.
  const std::uint64_t first = keeps_latest() ? std::max(cursor, head()) : cursor;
  const std::uint64_t tail = body_.tail.load();
  if (first >= tail) return std::nullopt;
  return keeps_latest() ? tail - 1 : first;
}

std::optional<Message> Log::read(Member& member, const Context& context,
                                 std::uint64_t number) const {
  const auto copy = [&] {
    return copy_message(member, context, cell_of(number), holder_of(number));
  };
  return region_.is_guarded() ? guard_message(region_, object_id_, copy()) : copy();
}

std::uint64_t Log::unread(std::uint64_t cursor) const noexcept {
  const std::optional<std::uint64_t> first = next(cursor);
  return first ? std::min(body_.tail.load() - *first, capacity()) : 0;
}

// The tail is read before the subscriber slots. A subscriber that this scan misses reads the tail
// later, and so starts no lower.
void Log::release() const noexcept {
  std::uint64_t lowest = body_.tail.load();
  const std::uint64_t first = head();
  if (lowest <= first) return;
  if (keeps_latest()) return raise_head(lowest - 1);
  for (const SubscriberSlot& subscriber : used_subscriber_slots()) {
    if (!is_present(subscriber.owner.load())) continue;
    lowest = std::min(lowest, subscriber.cursor.load());
    if (lowest <= first) return;
  }
  critical_window();
  raise_head(lowest);
}

void Log::raise_head(std::uint64_t number) const noexcept {
  raise_to(record_.floor, body_.first_serial + number);
  critical_window();
  body_.writable.notify_all();
}

bool Log::is_present(HoldWord owner) const noexcept { return owner && !is_reaped(region_, owner); }

SubscriberSlot* Log::claim_subscriber_slot(HoldWord self) const noexcept {
  for (std::uint32_t index = 0; index < body_.max_subscribers; ++index) {
    SubscriberSlot& subscriber = subscriber_slots()[index];
    HoldWord owner = subscriber.owner.load();
    if (is_present(owner)) continue;
    raise_to(body_.subscriber_slots_used, index + 1);
    if (!subscriber.owner.compare_exchange_strong(owner, self.as(Kind::none))) continue;
    // Until the store below, the cursor is the previous owner's, which is no higher.
    critical_window();
    subscriber.cursor.store(keeps_latest() ? 0 : body_.tail.load());
    critical_window();
    subscriber.owner.store(self);
    release();
    body_.writable.notify_all();
    return &subscriber;
  }
  return nullptr;
}

void Log::free_subscriber_slot(SubscriberSlot& subscriber) const noexcept {
  subscriber.owner.store(HoldWord());
  critical_window();
  release();
}

void Log::evict_dead_subscribers() const noexcept {
  for (SubscriberSlot& subscriber : used_subscriber_slots()) {
    HoldWord owner = subscriber.owner.load();
    // A dead subscriber in quarantine is not reaped yet. Its slot can still be freed, because it
    // has holds of its own on all that it was using.
    if (owner && reap_if_dead(region_, owner)) {
      subscriber.owner.compare_exchange_strong(owner, HoldWord());
    }
  }
  release();
}

std::size_t Log::count_subscribers() const noexcept {
  return std::ranges::count_if(used_subscriber_slots(), [this](const SubscriberSlot& subscriber) {
    const HoldWord owner = subscriber.owner.load();
    return owner.kind() == Kind::member && is_present(owner);
  });
}

std::uint64_t Log::version() const noexcept {
  const std::optional<std::uint64_t> latest = next(0);
  return latest ? version_of(*latest) : 0;
}

// The named object may end meanwhile, and its control storage may be punched out or reused. So the
// subscriber slots are read through the file, where a hole is harmless, and nothing in them is
// trusted.
TopicStats Log::stats() const {
  TopicStats stats;
  stats.policy = keeps_latest() ? TopicPolicy::latest : TopicPolicy::wait;
  stats.capacity = capacity();
  stats.closed = body_.closed.load() != 0;
  stats.depth = unread(head());
  stats.sent = body_.tail.load();

  std::vector<SubscriberSlot> copies(std::min(body_.subscriber_slots_used.load(), max_members));
  const auto offset =
      static_cast<off_t>(body_.control_offset + subscriber_slots_offset(body_.cells));
  if (pread(region_.fd(), copies.data(), copies.size() * sizeof(SubscriberSlot), offset) < 0)
    return stats;
  for (const SubscriberSlot& subscriber : copies) {
    const HoldWord owner = subscriber.owner.load();
    if (owner.kind() == Kind::member && owner.id() < max_members && is_present(owner)) {
      stats.subscribers.push_back(
          {region_.members[owner.id()].pid, unread(subscriber.cursor.load())});
    }
  }
  return stats;
}

}  // namespace tensorlease::detail
