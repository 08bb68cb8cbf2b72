// SPDX-License-Identifier: Apache-2.0
// The statistics that `Domain::stats` returns.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorlease/options.hpp"

namespace tensorlease {

/// A number of storages, and the sum of their sizes.
struct Usage {
  std::uint64_t storages = 0;
  std::uint64_t bytes = 0;
};

struct MemberStats {
  std::uint32_t id = 0;
  std::int32_t pid = 0;  ///< The pid is in the member's own pid namespace.
  std::string command;
  Usage held;
  Usage limbo;  ///< The storages that the member produced and dropped, and that others still hold.
  Usage device_held = {};
  Usage device_limbo = {};
  /// The blocks of device memory that the member exports or has imported.
  Usage device_mapped = {};
};

struct QueueStats {
  std::string name;
  std::uint64_t capacity = 0;
  std::uint64_t depth = 0;
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
  bool closed = false;
  Usage held;  ///< The storages that the waiting messages and the unfinished tasks hold.
  Usage device_held = {};
  std::uint64_t taken = 0;   ///< The tasks that takers have now.
  std::uint64_t failed = 0;  ///< The tasks that have used up their attempts.
};

struct SubscriberStats {
  std::int32_t pid = 0;
  std::uint64_t unread = 0;
};

struct TopicStats {
  std::string name;
  TopicPolicy policy = TopicPolicy::wait;
  std::uint64_t capacity = 0;
  std::uint64_t depth = 0;  ///< The number of messages that the topic keeps.
  std::uint64_t sent = 0;
  bool closed = false;
  Usage held = {};  ///< The storages that the kept messages hold.
  Usage device_held = {};
  std::vector<SubscriberStats> subscribers = {};
};

/// An entry of the catalog.
struct EntryStats {
  std::string name;
  std::uint64_t version = 0;
  Usage held = {};
  Usage device_held = {};
};

/// A cache. The counts cover all members, since the cache was created.
struct CacheStats {
  /// Returns the share of lookups that were hits, or 0 before the first lookup.
  [[nodiscard]] double hit_rate() const noexcept {
    return hits == 0 ? 0 : static_cast<double>(hits) / static_cast<double>(hits + misses);
  }

  std::string name;
  CachePolicy policy = CachePolicy::lru;
  std::uint64_t capacity = 0;
  /// What counts against the capacity: the host and GPU memory of the values, keys and records.
  std::uint64_t bytes = 0;
  std::uint64_t entries = 0;
  std::uint64_t hits = 0;  ///< This includes calls that waited for another's result.
  std::uint64_t misses = 0;
  std::uint64_t evictions = 0;
  std::uint64_t rejections = 0;  ///< The values that were not kept, for lack of room.
  Usage held = {};               ///< The storages that the values hold.
  Usage device_held = {};
};

struct ScopeStats {
  std::string name;  ///< The name is empty for the domain's own scope.
  std::uint64_t tickets = 0;
  Usage held;  ///< The storages that the scope's unredeemed tickets hold.
  Usage device_held = {};
};

/// A snapshot of a domain, which is exact while nothing in the domain changes. A storage counts
/// once in `held`, and once for each member, channel and scope that holds it. Storages on GPUs
/// count only in the fields whose names start with `device`.
struct Stats {
  std::string name;
  Backing backing = Backing::shm;
  std::uint64_t capacity = 0;
  std::uint64_t committed_bytes = 0;  ///< All the memory that the domain takes from the machine.
  std::uint64_t registry_bytes = 0;   ///< The part of `committed_bytes` that is not heap.
  Usage held;
  Usage limbo;
  Usage device_held;
  Usage device_limbo;
  Usage device_mapped;  ///< The blocks that members export or have imported, each counted once.
  std::vector<MemberStats> members;
  std::vector<QueueStats> queues;
  std::vector<ScopeStats> scopes;
  std::vector<TopicStats> topics;
  std::vector<EntryStats> catalog;
  std::vector<CacheStats> caches = {};
};

}  // namespace tensorlease
