// SPDX-License-Identifier: Apache-2.0
// The shared state of a topic or a catalog entry, and the steps on that state, none of which waits.
//
// A log numbers its messages from 0. Message n lies in cell n % cells, and its holds have the named
// object's serial `first_serial + n`. So raising the named object's floor releases every message
// below the floor in one step. The log has exactly the messages from its head, which is the floor,
// up to its tail.
//
//   append   take the writer word; hand the holds over; fill the cell; raise the tail; unlock
//   read     copy the cell; add a hold on each storage; check that the head has not passed it
//   release  raise the head to the slowest subscriber's cursor, or to the latest message
//
// A reader changes nothing that others wait for, and anyone may release. Whoever finds the writer
// dead takes the writer word, and drops the holds of the message that the writer did not append.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "channel/channel_event.hpp"
#include "channel/stream_end.hpp"
#include "message/encoded_message.hpp"
#include "tensorlease/core/named_object.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"

namespace tensorlease::detail {

/// One subscriber's record in a topic. The slot is free if its owner is zero or has been reaped.
struct SubscriberSlot {
  SharedWord owner;  ///< The member's word, which has the kind `none` until the cursor is set.
  std::atomic<std::uint64_t> cursor;  ///< The first message that the subscriber has not read.
};

/// The settings that are fixed when a log is made.
struct LogConfig {
  TopicPolicy policy = TopicPolicy::wait;
  std::uint32_t cells = 0;
  std::uint32_t max_subscribers = 0;
  std::uint32_t senders = 0;
  bool temporary = false;
  Timeout restart_timeout{0};
};

/// The body of a log's named object. The log's control storage has the cells, the subscriber slots,
/// and a word for each declared sender.
struct LogBody {
  Guarded<TopicPolicy> policy;
  Guarded<bool> temporary;
  Guarded<std::uint32_t> cells;
  Guarded<std::uint32_t> max_subscribers;
  Guarded<std::uint32_t> senders;
  Guarded<std::uint64_t> control_offset;  ///< The offset of the control storage in the file.
  Guarded<std::uint64_t> first_serial;
  Guarded<std::uint64_t> first_version;
  std::atomic<std::uint32_t> closed;
  std::atomic<std::uint32_t> subscriber_slots_used;  ///< No slot from this index on was ever used.
  SenderRestart restart;
  alignas(cache_line) SharedWord writer;
  EventCount unlocked;
  alignas(cache_line) std::atomic<std::uint64_t> tail;
  alignas(cache_line) ChannelEvent readable;
  alignas(cache_line) ChannelEvent writable;  ///< Signals room, or a new subscriber.
};
static_assert(sizeof(LogBody) <= sizeof(ObjectRecord::body));

/// A view of one log. The caller must have the log's named object open or hold the cold lock,
/// except to call `version` and `stats`.
class Log {
 public:
  /// One cell is for the message that is kept, and the other is for its replacement.
  static constexpr std::uint32_t cells_for_latest = 2;

  Log(const Region& region, std::uint32_t object_id) noexcept;
  /// Returns how to make a log's named object. The caller may set `permanent` in the result.
  static ObjectSpec spec(const Region& region, const LogConfig& config);
  /// Repairs after a dead writer, and releases what only dead subscribers had yet to read. This is
  /// the `ChannelKind::repair` of topics and catalog entries.
  static void repair(Transaction& transaction, std::uint32_t object_id);

  [[nodiscard]] LogBody& body() const noexcept { return body_; }
  [[nodiscard]] std::span<SharedWord> senders() const noexcept;
  [[nodiscard]] bool keeps_latest() const noexcept { return body_.policy == TopicPolicy::latest; }
  [[nodiscard]] std::uint64_t capacity() const noexcept {
    return keeps_latest() ? 1 : body_.cells.get();
  }

  /// Takes the writer word, or returns false if a live member has it.
  [[nodiscard]] bool try_lock(HoldWord self) const noexcept;
  void unlock() const noexcept;
  /// Spins briefly while a member is appending, and then repairs the log if that member is dead.
  /// Returns whether no live member is appending. The call takes the writer word only from a dead
  /// member.
  [[nodiscard]] bool spin_or_repair(HoldWord self) const noexcept;
  [[nodiscard]] bool has_room() const noexcept;
  /// Appends a message and returns its number. The caller must have the writer word, and the log
  /// must have room.
  std::uint64_t append(OutgoingMessage& outgoing) const;  // NOLINT(modernize-use-nodiscard)
  /// Releases every message, and returns whether there was any. The caller must have the writer
  /// word.
  [[nodiscard]] bool clear() const noexcept;

  /// Returns the number of the next message for a reader at `cursor`, or nothing if there is none.
  [[nodiscard]] std::optional<std::uint64_t> next(std::uint64_t cursor) const noexcept;
  /// Returns message `number` with new holds, or nothing if that message has been released.
  [[nodiscard]] std::optional<Message> read(Member& member, const Context& context,
                                            std::uint64_t number) const;
  [[nodiscard]] std::uint64_t unread(std::uint64_t cursor) const noexcept;
  /// Releases the messages that no subscriber can still read.
  void release() const noexcept;

  /// Returns null if every subscriber slot is taken.
  [[nodiscard]] SubscriberSlot* claim_subscriber_slot(HoldWord self) const noexcept;
  void free_subscriber_slot(SubscriberSlot& subscriber) const noexcept;
  /// Frees the slots of dead subscribers. This makes a system call for each subscriber.
  void evict_dead_subscribers() const noexcept;
  [[nodiscard]] std::size_t count_subscribers() const noexcept;

  /// Returns the version that a catalog entry has with message `number`.
  [[nodiscard]] std::uint64_t version_of(std::uint64_t number) const noexcept {
    return body_.first_version + number;
  }
  /// Returns the version of the latest message, or 0 if the log is empty.
  [[nodiscard]] std::uint64_t version() const noexcept;
  [[nodiscard]] TopicStats stats() const;

 private:
  [[nodiscard]] std::uint64_t head() const noexcept {
    return record_.floor.load() - body_.first_serial;
  }
  [[nodiscard]] bool take_over(HoldWord writer, HoldWord self) const noexcept;
  void raise_head(std::uint64_t number) const noexcept;
  [[nodiscard]] HoldWord holder_of(std::uint64_t number) const noexcept {
    return {HoldWord::Kind::message, object_id_, body_.first_serial + number};
  }
  [[nodiscard]] SharedMessage& cell_of(std::uint64_t number) const noexcept;
  [[nodiscard]] SubscriberSlot* subscriber_slots() const noexcept;
  [[nodiscard]] std::span<SubscriberSlot> used_subscriber_slots() const noexcept {
    return {subscriber_slots(), body_.subscriber_slots_used.load()};
  }
  [[nodiscard]] bool is_present(HoldWord owner) const noexcept;

  const Region& region_;
  std::uint32_t object_id_;
  ObjectRecord& record_;
  LogBody& body_;
};

}  // namespace tensorlease::detail
