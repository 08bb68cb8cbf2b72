// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "channel/stream_end.hpp"
#include "channel/waiter.hpp"
#include "tensorlease/topic.hpp"
#include "topic/log.hpp"

namespace tensorlease::detail {

/// Opens a topic's named object, making it if need be, and checks `options` against it.
OpenObject open_topic(Member& member, std::string_view name, const TopicOptions& options);

/// What this process's handles to one log share: the waiting to write, and its part in ending the
/// stream. Thread-safe.
class TopicState {
 public:
  TopicState(Member& member, OpenObject object);

  /// False if there was no room in time, or another sender stayed in the way.
  bool send(const Message& message, Timeout timeout);
  /// For a catalog entry: makes `message` the latest, and returns its version. The message also
  /// holds the control storage, so the entry lasts exactly as long as it has one.
  std::uint64_t replace(const Message& message);
  /// For a catalog entry. False if it has no message.
  bool clear();

  std::size_t count_subscribers();
  bool wait_for_subscribers(std::size_t count, Timeout timeout);

  [[nodiscard]] Member& member() const noexcept { return member_; }
  [[nodiscard]] const Log& log() const noexcept { return log_; }
  [[nodiscard]] StreamEnd& end() noexcept { return end_; }
  [[nodiscard]] const std::string& name() const noexcept { return name_; }

 private:
  class WriterLock;

  bool send(const Context& context, const Message& message);
  bool wait_for_room(Timeout timeout);

  Member& member_;
  Storage control_storage_;  // also keeps the member alive
  Log log_;
  StreamEnd end_;
  std::string name_;
  Waiter room_waiter_;
  Waiter lock_waiter_;
  RateLimiter subscriber_probes_{std::chrono::milliseconds(20)};
};

}  // namespace tensorlease::detail
