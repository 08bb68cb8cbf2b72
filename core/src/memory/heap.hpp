// SPDX-License-Identifier: Apache-2.0
// Divides the heap's addresses into extents: best fit from segregated free lists, with splitting
// and merging. This code keeps nothing in the heap itself, and knows nothing of pages.
//
//   | large | large | free | large |   free, in the main pool   | free, small.. | small | small |
//   0                                                            \_ an arena of a small pool
//
// A small storage that outlives its large neighbours would keep a whole chunk committed, and cut
// the free space in two. So each extent belongs to a pool, and free extents merge only within their
// pool. Large storages fill the main pool from the bottom. Each range of small sizes has a pool of
// its own, which takes arenas from the top of the main pool, and returns an arena when all of it is
// free.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>

#include "tensorlease/core/transaction.hpp"

namespace tensorlease::detail {

/// Returns the class of a size, which must be a multiple of the cache line. Each doubling of the
/// size has sixteen classes.
constexpr std::uint32_t size_class(std::uint64_t size) noexcept {
  const std::uint64_t lines = size / cache_line;
  const auto shift = static_cast<std::uint32_t>(std::bit_width(lines >> 5));
  return shift * 16 + static_cast<std::uint32_t>(lines >> shift);
}
static_assert(size_class(max_capacity) < size_classes);

inline constexpr std::uint32_t main_pool = 0;
inline constexpr std::uint64_t smallest_large_size = std::uint64_t{1} << 20;

/// Returns the pool for a size, which must be a multiple of the cache line. The sizes of a small
/// pool span a factor of four.
constexpr std::uint32_t pool_for(std::uint64_t size) noexcept {
  if (size >= smallest_large_size) return main_pool;
  return (static_cast<std::uint32_t>(std::bit_width(size / cache_line)) + 1) / 2;
}
static_assert(pool_for(cache_line) == 1 && pool_for(smallest_large_size - 1) == pool_count - 1);

/// The bytes of heap that a storage of `size` bytes takes, and the alignment that it gets.
struct Footprint {
  explicit Footprint(std::uint64_t size) noexcept
      : alignment(size > 4096 - cache_line ? page_size() : cache_line),
        bytes(round_up(std::max<std::uint64_t>(size, 1), alignment)) {}

  std::uint64_t alignment;
  std::uint64_t bytes;
};

/// A place that `take_extent` can use within the same transaction.
struct Fit {
  std::uint32_t extent;
  std::uint64_t offset;
};

enum class Search : std::uint8_t {
  quick,    ///< Try a few extents of each class, in the pool for the size.
  anywhere  ///< Try every free extent of every pool.
};

/// A quick search tries this many extents of each class.
inline constexpr int candidates_per_class = 8;

/// Returns the offset at which a storage fits in a free range. A large storage goes at the bottom
/// of the range, and a small storage at the top.
std::optional<std::uint64_t> place_between(std::uint64_t begin, std::uint64_t end,
                                           Footprint need) noexcept;

/// Makes the whole heap one free extent.
void format_heap(Transaction& transaction);

/// Finds a place for a storage, or returns nothing. A quick search may give a small pool a new
/// arena; commit that change only together with `take_extent`.
std::optional<Fit> find_fit(Transaction& transaction, Footprint need, Search search);
std::uint32_t take_extent(Transaction& transaction, Fit fit, std::uint64_t bytes);
void free_extent(Transaction& transaction, std::uint32_t index) noexcept;

/// Gives the main pool the free ends of arenas, so that no two free extents are neighbours. It
/// commits after each move.
void merge_across_pools(Transaction& transaction) noexcept;

/// Calls `visit(extent)` for every pool's free extents in the class of `size` and above.
template <typename Visit>
void for_each_free_extent(const Transaction& transaction, std::uint64_t size, Visit visit) {
  const Region& region = transaction.region;
  for (const Pool& pool : region.header->pools) {
    for (std::uint32_t group = pool.next_occupied_class(size_class(size)); group < size_classes;
         group = pool.next_occupied_class(group + 1)) {
      for (std::uint32_t index = pool.free_extents[group]; index != 0;
           index = region.extents[index].next_free) {
        visit(region.extents[index]);
      }
    }
  }
}

}  // namespace tensorlease::detail
