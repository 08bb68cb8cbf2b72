// SPDX-License-Identifier: Apache-2.0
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
  shm,    ///< /dev/shm, limited by the size of that file system
  memfd,  ///< anonymous memory, limited by the machine and the cgroup
};

/// What a topic does about a subscriber that falls behind.
enum class TopicPolicy : std::uint8_t {
  wait,    ///< senders wait for the slowest, so every subscriber gets every message
  latest,  ///< only the latest message is kept, so a slow subscriber skips and nobody waits
};

/// `backing` and `capacity` matter only to the process that creates the domain.
struct DomainOptions {
  /// By default `TENSORLEASE_BACKING`, else /dev/shm if it is a tmpfs with 1 GiB free and room for
  /// the whole domain, else memfd.
  std::optional<Backing> backing = std::nullopt;
  /// The most bytes that storages may take. By default `TENSORLEASE_CAPACITY`, else all that the
  /// backing offers, less room for the rest of the job under a cgroup's limit. It is rounded up to
  /// 2 MiB, and lowered to fit resource and cgroup limits.
  std::optional<std::size_t> capacity = std::nullopt;
  /// Bounds opening, and each later wait for a member stopped in the middle of changing the heap.
  Timeout timeout = default_timeout;
};

}  // namespace tensorlease
