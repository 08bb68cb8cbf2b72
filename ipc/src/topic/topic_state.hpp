// SPDX-License-Identifier: Apache-2.0
// The state behind a `Topic` handle, which the catalog also uses to write an entry.
#pragma once

#include <cstdint>
#include <string>

#include "channel/stream_end.hpp"
#include "channel/waiter.hpp"
#include "tensorlease/topic.hpp"
#include "topic/log.hpp"

namespace tensorlease::detail {

/// Opens or creates a topic's named object, and checks `options` against the topic.
OpenObject open_topic(Member& member, std::string_view name, const TopicOptions& options);

/// The state that this process's handles to one log share. It adds waiting and the end of the
/// stream to the writing steps of `Log`. This class is thread-safe.
class TopicState {
 public:
  TopicState(Member& member, OpenObject object);

  /// Returns false if there was no room in time, or another sender kept the writer word too long.
  bool send(const Message& message, Timeout timeout);
  /// Makes `message` the latest message of a catalog entry, and returns its version. The message
  /// also holds the control storage, so the entry lasts exactly as long as it has a message.
  std::uint64_t replace(const Message& message);
  /// Empties a catalog entry. Returns false if the entry has no message.
  bool clear();

  /// Returns whether there is room, and no other sender is in the way. Throws as `send` does.
  bool can_send() { return wait_for_room(Timeout{0}) && log_.spin_or_repair(member_.self()); }
  std::size_t count_subscribers();
  bool wait_for_subscribers(std::size_t count, Timeout timeout);

  [[nodiscard]] Member& member() const noexcept { return member_; }
  [[nodiscard]] const Log& log() const noexcept { return log_; }
  [[nodiscard]] StreamEnd& end() noexcept { return end_; }
  [[nodiscard]] const std::string& name() const noexcept { return name_; }

 private:
  class WriterLock;

  bool wait_for_room(Timeout timeout);

  Member& member_;
  Storage control_storage_;  // This handle also keeps the member alive.
  Log log_;
  StreamEnd end_;
  std::string name_;
  Waiter room_waiter_;
  Waiter lock_waiter_;
  RateLimiter subscriber_probes_{std::chrono::milliseconds(20)};
};

}  // namespace tensorlease::detail
