// SPDX-License-Identifier: Apache-2.0
// What a cache keeps in shared memory. Any change to these types needs a new `layout_version`.
//
//   buckets --> entry --> entry          an entry's record, in a chain of cells:
//                 |                        | key size: 2 bytes | key | encoded message |
//                 +--> cell --> cell
//
// Buckets, entries and cells lie in storages that are attached to the named object. They last as
// long as the cache, so a slow reader never touches memory that has become something else. Index 0
// of the entries and of the cells is unused, so that 0 means "none".
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "tensorlease/core/layout.hpp"

namespace tensorlease::detail {

/// The index of an entry or a cell, which readers may follow without the lock.
using CacheLink = std::atomic<std::uint32_t>;

struct CacheEntry {
  /// This is the time of the last use, plus `used_again` if there was a hit since the hand last
  /// passed. It is only a hint for eviction, and readers write it even after the entry is reused.
  Guarded<std::uint64_t> last_use;
  /// The next entry in the bucket. Tables of even and odd levels each have their own link.
  std::array<CacheLink, 2> next;
  CacheLink first_cell;
  std::atomic<std::uint32_t> hash;
  /// These link all entries in a ring, for eviction. `newer` also links the unused entries.
  CacheLink older;
  CacheLink newer;

  static constexpr std::uint64_t used_again = 1;
};

struct CacheCell {
  CacheLink next;  ///< This also links the unused cells.
  std::array<std::atomic<std::uint32_t>, 7> words;
};

/// A table of entries or of cells, which grows by segments. segmented_table.hpp has its rules.
struct SegmentedTableState {
  static constexpr std::uint32_t max_segments = 336;

  Guarded<std::uint32_t> segments;
  Guarded<std::uint32_t> first_unused;
  Guarded<std::uint32_t> unused;
  std::array<Guarded<std::uint64_t>, max_segments> offsets;  ///< The offsets are in the file.
};

/// Says that a thread is computing a key. The claim is free if its owner is zero or was reaped.
struct CacheClaim {
  SharedWord owner;
  std::atomic<std::uint64_t> hash;
  Guarded<std::uint32_t> thread;
  /// This is one more than the index of the claim for which the thread waits, or 0.
  Guarded<std::uint16_t> awaited;
  Guarded<bool> is_outdated;  ///< The key has been put or removed since the claim was taken.
};

/// A cache's control storage, which is all zero bytes at first.
struct CacheControl {
  /// Level 0 of the hash table has this many buckets, and each further level has twice as many.
  static constexpr std::uint32_t first_buckets = 256;
  static constexpr std::uint32_t max_levels = 17;

  /// A stripe is the keys whose hashes are equal modulo this count, so a bucket lies in one stripe.
  /// The stripe's version rises before any of its entries is released or reused.
  std::array<std::atomic<std::uint64_t>, first_buckets> versions;
  std::array<CacheLink, first_buckets> buckets;
  std::array<Guarded<std::uint64_t>, max_levels> level_offsets;  ///< The offsets are in the file.
  alignas(cache_line) SegmentedTableState entries;
  alignas(cache_line) SegmentedTableState cells;
  alignas(cache_line) std::array<CacheClaim, max_members> claims;
};

/// The lookups of the members whose ids are equal modulo the number of these counters.
struct alignas(cache_line) LookupCounters {
  std::atomic<std::uint64_t> hits;
  std::atomic<std::uint64_t> misses;
};

/// The body of a cache's named object. It has all that the statistics read.
struct CacheBody {
  Guarded<CachePolicy> policy;
  Guarded<bool> temporary;
  Guarded<bool> has_default_capacity;
  Guarded<std::uint64_t> capacity;
  Guarded<std::uint64_t> control_offset;  ///< The offset of the control storage in the file.
  std::atomic<std::uint32_t> level;

  /// The entry that is in no bucket, but has cells and may have holds with the word
  /// `pending_holder`. Whoever takes the lock next frees it.
  alignas(cache_line) Guarded<std::uint32_t> pending;
  Guarded<HoldWord> pending_holder;
  Guarded<std::uint32_t> hand;  ///< The entry that eviction looks at next.
  Guarded<std::uint64_t> entries;
  Guarded<std::uint64_t> bytes;
  Guarded<std::uint64_t> host_storages;
  Guarded<std::uint64_t> host_bytes;
  Guarded<std::uint64_t> device_storages;
  Guarded<std::uint64_t> device_bytes;
  Guarded<std::uint64_t> evictions;
  std::atomic<std::uint64_t> rejections;
  Guarded<std::uint32_t> claims_used;  ///< No claim from this index on was ever taken.
  EventCount claim_released;

  std::array<LookupCounters, 12> lookups;
};

static_assert(sizeof(CacheEntry) == 32 && sizeof(CacheCell) == 32);
static_assert(sizeof(CacheBody) <= sizeof(ObjectRecord::body));

}  // namespace tensorlease::detail
