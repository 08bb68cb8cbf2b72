// SPDX-License-Identifier: Apache-2.0
// Timeouts, and the options of a domain, a topic and a cache.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace tensorlease {

/// How long a call may wait. Zero or less does not wait; `Timeout::max()` waits for ever.
using Timeout = std::chrono::nanoseconds;

inline constexpr Timeout default_timeout = std::chrono::seconds(10);

/// Where a domain's file lives.
enum class Backing : std::uint8_t {
  shm,    ///< The file is in /dev/shm, and the size of that file system limits it.
  memfd,  ///< The file is anonymous memory, which the machine and the cgroup limit.
};

/// What a topic does about a subscriber that falls behind.
enum class TopicPolicy : std::uint8_t {
  wait,    ///< Senders wait for the slowest subscriber, so every subscriber gets every message.
  latest,  ///< Only the latest message is kept, so a slow subscriber skips and nobody waits.
};

/// What a full cache does with a new value.
enum class CachePolicy : std::uint8_t {
  lru,   ///< It evicts values that have not been used for long, to make room.
  keep,  ///< It keeps what it has, and does not take the new value.
};

/// The options of `Domain::open`. `backing` and `capacity` matter only to the process that creates
/// the domain.
struct DomainOptions {
  /// Where the file lives. The default is `TENSORLEASE_BACKING` if that is set. Otherwise it is
  /// /dev/shm if that is a tmpfs with 1 GiB free and room for the whole domain, and memfd if not.
  std::optional<Backing> backing = std::nullopt;
  /// The most bytes that storages may take. The default is `TENSORLEASE_CAPACITY` if that is set.
  /// Otherwise it is all that the backing offers, less room for the rest of the job under a
  /// cgroup's limit. The capacity is rounded up to 2 MiB, and lowered to fit resource and cgroup
  /// limits.
  std::optional<std::size_t> capacity = std::nullopt;
  /// How long opening may take. This also bounds each later wait for a member that is stopped in
  /// the middle of changing the heap.
  Timeout timeout = default_timeout;
};

}  // namespace tensorlease
