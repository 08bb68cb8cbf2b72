// SPDX-License-Identifier: Apache-2.0
// The shared state of a topic or a catalog entry, and the steps on it that never wait.
//
// A log numbers its messages from 0. Message n lies in cell n % cells, and its holds have the
// named object's serial `first_serial + n`. So raising the named object's floor releases every
// message below it in one step, and the log has exactly those from its head, which is the floor, up
// to its tail.
//
//   append   take the writer word; hand the holds over; fill the cell; raise the tail; let go
//   read     copy the cell; add a hold on each storage; check that the head has not passed it
//   release  raise the head to the slowest subscriber's cursor, or to the latest message
//
// A reader changes nothing that others wait for, and anyone may release. Whoever finds the writer
// dead takes its word, and drops the holds of the message that it did not append.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "message/encoded_message.hpp"
#include "tensorlease/core/named_object.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"

namespace tensorlease::detail {

/// A subscriber's place. It is free if its owner is zero or reaped.
struct SubscriberSlot {
  SharedWord owner;                   ///< of no kind until the cursor is set, then the member
  std::atomic<std::uint64_t> cursor;  ///< the first message that it has not read
};

/// What is fixed when a log is made.
struct LogConfig {
  TopicPolicy policy = TopicPolicy::wait;
  std::uint32_t cells = 0;
  std::uint32_t max_subscribers = 0;
  std::uint32_t senders = 0;
  bool temporary = false;
};

/// The body of a log's named object. Its control storage has the cells, the seats, and a word per
/// declared sender.
struct LogBody {
  Guarded<TopicPolicy> policy;
  Guarded<bool> temporary;
  Guarded<std::uint32_t> cells;
  Guarded<std::uint32_t> max_subscribers;
  Guarded<std::uint32_t> senders;
  Guarded<std::uint64_t> control_offset;  ///< its offset in the file
  Guarded<std::uint64_t> first_serial;
  Guarded<std::uint64_t> first_version;
  std::atomic<std::uint32_t> closed;
  std::atomic<std::uint32_t> subscriber_slots_used;  ///< the high-water mark
  alignas(cache_line) SharedWord writer;
  EventCount unlocked;
  alignas(cache_line) std::atomic<std::uint64_t> tail;
  alignas(cache_line) EventCount readable;
  alignas(cache_line) EventCount writable;  ///< there is room, or a new subscriber
};
static_assert(sizeof(LogBody) <= sizeof(ObjectRecord::body));

/// A view of one log. The caller must have its named object open or hold the cold lock, except for
/// `version` and `count`.
class Log {
 public:
  /// One for the message that is kept, and one for its replacement.
  static constexpr std::uint32_t cells_for_latest = 2;

  Log(const Region& region, std::uint32_t object_id) noexcept;
  /// How to make a log. It is not permanent unless the caller says so.
  static ObjectSpec spec(const Region& region, const LogConfig& config);
  /// The `ChannelKind::repair` of topics and catalog entries.
  static void repair(const Context& context, std::uint32_t object_id);

  [[nodiscard]] LogBody& body() const noexcept { return body_; }
  [[nodiscard]] std::span<SharedWord> senders() const noexcept;
  [[nodiscard]] bool keeps_latest() const noexcept { return body_.policy == TopicPolicy::latest; }
  [[nodiscard]] std::uint64_t capacity() const noexcept {
    return keeps_latest() ? 1 : body_.cells.get();
  }

  /// False if a live member has the writer word.
  [[nodiscard]] bool try_lock(HoldWord self) const noexcept;
  void unlock() const noexcept;
  /// Whether no live member is appending. It takes the word only to finish what a dead one left.
  [[nodiscard]] bool spin_or_repair(HoldWord self) const noexcept;
  [[nodiscard]] bool has_room() const noexcept;
  /// Needs the writer word, and room. Returns the message's number.
  std::uint64_t append(OutgoingMessage& outgoing) const;  // NOLINT(modernize-use-nodiscard)
  /// Needs the writer word. Releases every message, and says whether there was one.
  [[nodiscard]] bool clear() const noexcept;

  /// The number of the message that follows `cursor`, if there is one.
  [[nodiscard]] std::optional<std::uint64_t> next(std::uint64_t cursor) const noexcept;
  /// Nothing if that message has been released.
  [[nodiscard]] std::optional<Message> read(Member& member, const Context& context,
                                            std::uint64_t number) const;
  [[nodiscard]] std::uint64_t unread(std::uint64_t cursor) const noexcept;
  /// Releases the messages that no subscriber can still read.
  void release() const noexcept;

  /// Null if every seat is taken.
  [[nodiscard]] SubscriberSlot* claim_subscriber_slot(HoldWord self) const noexcept;
  void free_subscriber_slot(SubscriberSlot& subscriber) const noexcept;
  /// Frees the seats of the dead. Makes a system call for each subscriber.
  void evict_dead_subscribers() const noexcept;
  [[nodiscard]] std::size_t count_subscribers() const noexcept;

  /// A catalog entry's version of a message.
  [[nodiscard]] std::uint64_t version_of(std::uint64_t number) const noexcept {
    return body_.first_version + number;
  }
  /// That of the latest message, or 0.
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
