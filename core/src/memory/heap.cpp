// SPDX-License-Identifier: Apache-2.0
// The free lists, and the splitting and merging of extents. heap.hpp describes the pools.
#include "memory/heap.hpp"

#include <algorithm>
#include <utility>

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// A new arena is this many times the size of its pool, so that a pool has few arenas.
constexpr std::uint64_t arena_growth = 4;
constexpr std::uint64_t smallest_arena = std::uint64_t{16} << 10;
// The heap is at least this many times an arena, unless one storage needs more.
constexpr std::uint64_t min_arenas_per_heap = 16;

Pool& pool_of(const Region& region, const Extent& extent) noexcept {
  return region.header->pools[extent.pool];
}

std::uint64_t end_of(const Extent& extent) noexcept { return extent.offset + extent.size; }

void mark_class(Transaction& transaction, Pool& pool, std::uint32_t group, bool occupied) noexcept {
  Guarded<std::uint64_t>& word = pool.occupied_classes[group / 64];
  const std::uint64_t bit = std::uint64_t{1} << (group % 64);
  transaction.set(word, occupied ? word | bit : word & ~bit);
}

void list_as_free(Transaction& transaction, std::uint32_t index) noexcept {
  const Region& region = transaction.region;
  Extent& extent = region.extents[index];
  const std::uint32_t group = size_class(extent.size);
  Pool& pool = pool_of(region, extent);
  Guarded<std::uint32_t>& first = pool.free_extents[group];
  if (first != 0) {
    transaction.set(region.extents[first].previous_free, index);
  } else {
    mark_class(transaction, pool, group, true);
  }
  transaction.set(extent.next_free, first);
  transaction.set(extent.previous_free, 0);
  transaction.set(extent.is_free, 1);
  transaction.set(first, index);
}

void unlist(Transaction& transaction, std::uint32_t index) noexcept {
  const Region& region = transaction.region;
  Extent& extent = region.extents[index];
  const std::uint32_t group = size_class(extent.size);
  const std::uint32_t previous = extent.previous_free;
  const std::uint32_t next = extent.next_free;
  Pool& pool = pool_of(region, extent);
  transaction.set(previous != 0 ? region.extents[previous].next_free : pool.free_extents[group],
                  next);
  if (next != 0) transaction.set(region.extents[next].previous_free, previous);
  if (previous == 0 && next == 0) mark_class(transaction, pool, group, false);
  transaction.set(extent.is_free, 0);
}

// Splits an extent that is on no free list after `bytes`, and returns the second part.
std::uint32_t split(Transaction& transaction, std::uint32_t index, std::uint64_t bytes) {
  const Region& region = transaction.region;
  const std::uint32_t added = take_record(transaction, region.extents, &Extent::next_free);
  if (added == 0) {
    throw LimitError(
        cat("the heap has reached its limit of ", region.extents.limit - 1, " pieces"));
  }
  Extent& first = region.extents[index];
  Extent& second = region.extents[added];
  transaction.set(second.pool, first.pool);
  transaction.set(second.offset, first.offset + bytes);
  transaction.set(second.size, first.size - bytes);
  transaction.set(second.before, index);
  transaction.set(second.after, first.after);
  if (first.after != 0) transaction.set(region.extents[first.after].before, added);
  transaction.set(first.after, added);
  transaction.set(first.size, bytes);
  return added;
}

// Joins the extent `index` and the extent after it. Neither may be on a free list.
void absorb_next(Transaction& transaction, std::uint32_t index) noexcept {
  const Region& region = transaction.region;
  Extent& first = region.extents[index];
  const std::uint32_t removed = first.after;
  const Extent& second = region.extents[removed];
  transaction.set(first.size, first.size + second.size);
  transaction.set(first.after, second.after);
  if (second.after != 0) transaction.set(region.extents[second.after].before, index);
  return_record(transaction, region.extents, &Extent::next_free, removed);
}

// Joins an extent that is on no free list to the free neighbours in its pool. Returns the joined
// extent, which is on no free list either.
std::uint32_t merge(Transaction& transaction, std::uint32_t index) noexcept {
  const Table<Extent>& extents = transaction.region.extents;
  const auto joins = [&extents, pool = extents[index].pool.get()](std::uint32_t other) {
    return other != 0 && extents[other].is_free != 0 && extents[other].pool == pool;
  };
  if (const std::uint32_t after = extents[index].after; joins(after)) {
    unlist(transaction, after);
    absorb_next(transaction, index);
  }
  const std::uint32_t before = extents[index].before;
  if (!joins(before)) return index;
  unlist(transaction, before);
  absorb_next(transaction, before);
  return before;
}

// Moves an extent that is on no free list to another pool, and lists it as free there.
void move_to_pool(Transaction& transaction, std::uint32_t index, std::uint32_t pool) noexcept {
  const Region& region = transaction.region;
  Extent& extent = region.extents[index];
  Pool& from = pool_of(region, extent);
  Pool& to = region.header->pools[pool];
  transaction.set(from.bytes, from.bytes - extent.size);
  transaction.set(to.bytes, to.bytes + extent.size);
  transaction.set(extent.pool, pool);
  list_as_free(transaction, merge(transaction, index));
}

template <typename Accept>
bool has_neighbour(const Region& region, const Extent& extent, Accept accept) noexcept {
  return (extent.before != 0 && accept(region.extents[extent.before])) ||
         (extent.after != 0 && accept(region.extents[extent.after]));
}

// Calls `visit(fit)` for each extent of a free list that has room, until `visit` returns false.
template <typename Visit>
void for_each_fit(const Region& region, std::uint32_t first, Footprint need, Search search,
                  Visit visit) {
  std::uint32_t index = first;
  for (int seen = 0; index != 0 && (search == Search::anywhere || seen < candidates_per_class);
       ++seen, index = region.extents[index].next_free) {
    const Extent& extent = region.extents[index];
    const std::optional<std::uint64_t> offset = place_between(extent.offset, end_of(extent), need);
    if (offset && !visit(Fit{index, *offset})) return;
  }
}

std::optional<Fit> best_fit(const Region& region, const Pool& pool, Footprint need, Search search) {
  std::optional<Fit> best;
  for (std::uint32_t group = pool.next_occupied_class(size_class(need.bytes)); group < size_classes;
       group = pool.next_occupied_class(group + 1)) {
    for_each_fit(region, pool.free_extents[group], need, search, [&](Fit fit) {
      const std::uint64_t size = region.extents[fit.extent].size;
      if (!best || size < region.extents[best->extent].size) best = fit;
      return size != need.bytes;
    });
    if (best) break;
  }
  return best;
}

// Gives the small pool for `need` a new arena, from the top of the main pool's highest extent that
// has room. Returns false if no extent has room.
bool add_arena(Transaction& transaction, Footprint need) {
  const Region& region = transaction.region;
  const Pool& main = region.header->pools[main_pool];
  Fit highest{};
  for (std::uint32_t group = main.next_occupied_class(size_class(need.bytes)); group < size_classes;
       group = main.next_occupied_class(group + 1)) {
    for_each_fit(region, main.free_extents[group], need, Search::quick, [&highest](Fit fit) {
      if (fit.offset >= highest.offset) highest = fit;
      return true;
    });
  }
  if (highest.extent == 0) return false;

  const std::uint32_t pool = pool_for(need.bytes);
  const std::uint64_t wanted =
      std::clamp(arena_growth * std::max(region.header->pools[pool].bytes.get(), need.bytes),
                 smallest_arena, region.capacity() / min_arenas_per_heap);
  const Extent& source = region.extents[highest.extent];
  const std::uint64_t start =
      std::min(highest.offset, end_of(source) - std::min(wanted, source.size.get())) / page_size() *
      page_size();
  std::uint32_t arena = highest.extent;
  unlist(transaction, arena);
  if (start > source.offset) {
    arena = split(transaction, highest.extent, start - source.offset);
    list_as_free(transaction, highest.extent);
  }
  move_to_pool(transaction, arena, pool);
  return true;
}

}  // namespace

std::optional<std::uint64_t> place_between(std::uint64_t begin, std::uint64_t end,
                                           Footprint need) noexcept {
  const std::uint64_t lowest = round_up(begin, need.alignment);
  if (lowest + need.bytes > end) return std::nullopt;
  if (pool_for(need.bytes) == main_pool) return lowest;
  return (end - need.bytes) / need.alignment * need.alignment;
}

void format_heap(Transaction& transaction) {
  const Region& region = transaction.region;
  const std::uint32_t index = take_record(transaction, region.extents, &Extent::next_free);
  transaction.set(region.extents[index].size, region.capacity());
  transaction.set(region.header->pools[main_pool].bytes, region.capacity());
  list_as_free(transaction, index);
}

std::optional<Fit> find_fit(Transaction& transaction, Footprint need, Search search) {
  const Region& region = transaction.region;
  if (search == Search::quick) {
    const std::uint32_t own = pool_for(need.bytes);
    const std::optional<Fit> fit = best_fit(region, region.header->pools[own], need, search);
    if (fit || own == main_pool || !add_arena(transaction, need)) return fit;
    return best_fit(region, region.header->pools[own], need, search);
  }
  std::optional<Fit> best;
  for (const Pool& pool : region.header->pools) {
    const std::optional<Fit> fit = best_fit(region, pool, need, search);
    if (fit && (!best || region.extents[fit->extent].size < region.extents[best->extent].size)) {
      best = fit;
    }
  }
  return best;
}

std::uint32_t take_extent(Transaction& transaction, Fit fit, std::uint64_t bytes) {
  const Region& region = transaction.region;
  std::uint32_t index = fit.extent;
  unlist(transaction, index);
  if (const std::uint64_t padding = fit.offset - region.extents[index].offset; padding != 0) {
    index = split(transaction, fit.extent, padding);
    list_as_free(transaction, fit.extent);
  }
  if (region.extents[index].size > bytes) {
    list_as_free(transaction, split(transaction, index, bytes));
  }
  return index;
}

void free_extent(Transaction& transaction, std::uint32_t index) noexcept {
  const Region& region = transaction.region;
  index = merge(transaction, index);
  const Extent& extent = region.extents[index];
  const auto shares_pool = [&extent](const Extent& other) { return other.pool == extent.pool; };
  if (extent.pool == main_pool || has_neighbour(region, extent, shares_pool)) {
    list_as_free(transaction, index);
  } else {
    move_to_pool(transaction, index, main_pool);
  }
}

void merge_across_pools(Transaction& transaction) noexcept {
  const Region& region = transaction.region;
  const auto is_free = [](const Extent& other) { return other.is_free != 0; };
  for (std::uint32_t id = main_pool + 1; id < pool_count; ++id) {
    const Pool& pool = region.header->pools[id];
    for (std::uint32_t group = pool.next_occupied_class(0); group < size_classes;
         group = pool.next_occupied_class(group + 1)) {
      for (std::uint32_t next = pool.free_extents[group]; next != 0;) {
        // A move merges only with the main pool's extents, so the rest of this list is unchanged.
        const std::uint32_t index = std::exchange(next, region.extents[next].next_free);
        if (!has_neighbour(region, region.extents[index], is_free)) continue;
        unlist(transaction, index);
        move_to_pool(transaction, index, main_pool);
        transaction.commit();
      }
    }
  }
}

}  // namespace tensorlease::detail
