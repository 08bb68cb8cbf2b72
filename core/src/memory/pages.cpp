// SPDX-License-Identifier: Apache-2.0
// Committing and punching chunks, in steps that are safe if the member dies between any two.
#include "memory/pages.hpp"

#include <algorithm>

#include "memory/retention.hpp"
#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/core/membership.hpp"

namespace tensorlease::detail {

namespace {

// Other members may be growing too, so a long commit checks the remaining memory again after this
// many chunks.
constexpr std::uint64_t chunks_per_check = 4;

std::uint32_t index_of(const Region& region, const Chunk& chunk) noexcept {
  return static_cast<std::uint32_t>(&chunk - region.chunks.data());
}

std::byte* start_of(const Region& region, const Chunk& chunk) noexcept {
  return region.heap + index_of(region, chunk) * chunk_size;
}

bool is_being_punched(const Region& region, HoldWord state) noexcept {
  return state.kind() == HoldWord::Kind::member && !reap_if_dead(region, state);
}

void raise_chunk_mark(const Region& region, std::uint32_t index) noexcept {
  const auto from_top = static_cast<std::uint32_t>(region.chunks.size() - index);
  if (index < from_top) {
    raise_to(region.header->bottom_chunks_used, index + 1);
  } else {
    raise_to(region.header->top_chunks_used, from_top);
  }
}

// A chunk is `partial` from before its first page is committed until after its last, so that a
// death in between leaves no page unaccounted for.
void commit_chunk(const Context& context, Chunk& chunk) {
  const Region& region = context.region;
  raise_chunk_mark(region, index_of(region, chunk));

  PeerDeadline deadline(std::max<Timeout>(context.lock_timeout, std::chrono::milliseconds(20)));
  for (HoldWord state = chunk.state.load(); state != Chunk::partial; state = chunk.state.load()) {
    if (state == Chunk::committed) return;
    if (!is_being_punched(region, state)) {
      chunk.state.compare_exchange_strong(state, Chunk::partial);
    } else if (deadline.passed()) {
      throw_stopped(region, state, deadline.waited(), "giving memory back");
    } else {
      sleep_for(std::chrono::microseconds(100));
    }
  }
  learn_from_regrowth(region, chunk);
  Region::ask_for_huge_page(start_of(region, chunk));
  region.commit(start_of(region, chunk), chunk_size);
  critical_window();
  chunk.state.store(Chunk::committed);
}

// Returns whether a chunk that is wholly free is idle.
bool is_idle(const Region& region, const Chunk& chunk, std::uint32_t min_age) noexcept {
  const HoldWord state = chunk.state.load();
  return state != Chunk::empty && chunk.pin == 0 &&
         region.header->tick.load() - chunk.freed_at >= min_age && !is_being_punched(region, state);
}

// Marks a chunk as being punched by the caller, unless it is not idle. A member that allocates in
// the chunk afterwards waits for the punch to end.
bool claim_if_idle(const Context& context, std::uint32_t index, std::uint32_t min_age) {
  const Transaction transaction(context);
  const std::uint64_t start = index * chunk_size;
  bool is_free = false;
  for_each_free_extent(transaction, chunk_size, [&](const Extent& extent) {
    is_free |= extent.offset <= start && start + chunk_size <= extent.offset + extent.size;
  });
  Chunk& chunk = context.region.chunks[index];
  if (!is_free || !is_idle(context.region, chunk, min_age)) return false;
  chunk.state.store(context.self);
  return true;
}

// Calls `visit(index)` in order for the chunks from `begin` up to `end`, except for those in the
// middle of the heap that have never been committed.
template <typename Visit>
void for_each_used_chunk(const Region& region, std::uint64_t begin, std::uint64_t end,
                         Visit visit) {
  const std::uint64_t unused_begin = region.header->bottom_chunks_used.load();
  const std::uint64_t unused_end = region.chunks.size() - region.header->top_chunks_used.load();
  for (std::uint64_t index = begin; index < end; ++index) {
    if (unused_begin <= index && index < unused_end) {
      index = unused_end - 1;
    } else {
      visit(static_cast<std::uint32_t>(index));
    }
  }
}

// Returns the offset at which a storage fits in the committed part of a free extent. As in any
// extent, a large storage goes as low as it can, and a small storage as high.
std::optional<std::uint64_t> place_in_committed(const Region& region, const Extent& extent,
                                                Footprint need) {
  const bool is_large = pool_for(need.bytes) == main_pool;
  const std::uint64_t end = extent.offset + extent.size;
  std::optional<std::uint64_t> found;
  std::uint64_t run_begin = extent.offset;
  std::uint64_t run_end = run_begin;
  const auto extend_run = [&](std::uint32_t index) {
    const Chunk& chunk = region.chunks[index];
    if (is_large ? found.has_value() : chunk.mark != Chunk::Mark::reserved) return;
    if (chunk.state.load() != Chunk::committed) return;
    if (index * chunk_size > run_end) run_begin = index * chunk_size;
    run_end = std::min(end, (index + 1) * chunk_size);
    if (const auto offset = place_between(run_begin, run_end, need)) found = offset;
  };
  for_each_used_chunk(region, extent.offset / chunk_size, (end - 1) / chunk_size + 1, extend_run);
  return found;
}

// Punches the stray pages between a table's committed records and `next_part`. Records come into
// use only under the cold lock. So while the lock is held, no record beyond the committed ones is
// in use, and a member that is growing the table gets at most one `table_step` further.
template <typename Record>
std::uint64_t punch_unused_records(const Context& context, const Table<Record>& table,
                                   void* next_part) {
  constexpr std::ptrdiff_t max_bytes_at_once = 8 * chunk_size;
  const Region& region = context.region;
  std::byte* const first = reinterpret_cast<std::byte*>(table.records);
  std::byte* const end = static_cast<std::byte*>(next_part);
  std::uint64_t bytes = 0;
  for (std::byte* at = first; at < end;) {
    const Transaction transaction(context);
    at = region.find_data(std::max(at, first + table.committed_bytes->load() + table_step));
    if (at == nullptr || at >= end) break;
    const std::uint64_t size = std::min(end - at, max_bytes_at_once);
    const std::uint64_t before = region.committed_bytes();
    if (!region.punch(at, size)) break;
    bytes += before - std::min(before, region.committed_bytes());
    at += size;
  }
  return bytes;
}

}  // namespace

std::uint64_t missing_bytes(const Region& region, std::uint64_t offset, std::uint64_t size) {
  return chunk_size *
         std::ranges::count_if(chunks_of(region, offset, size), [](const Chunk& chunk) {
           return chunk.state.load() != Chunk::committed;
         });
}

std::optional<Fit> find_committed_fit(const Transaction& transaction, Footprint need) {
  const Region& region = transaction.region;
  const Pool& pool = region.header->pools[main_pool];
  for (std::uint32_t group = pool.next_occupied_class(size_class(need.bytes)); group < size_classes;
       group = pool.next_occupied_class(group + 1)) {
    std::uint32_t index = pool.free_extents[group];
    for (int seen = 0; index != 0 && seen < candidates_per_class; ++seen) {
      const Extent& extent = region.extents[index];
      if (const auto offset = place_in_committed(region, extent, need)) return Fit{index, *offset};
      index = extent.next_free;
    }
  }
  return std::nullopt;
}

Growth growth_of(const Region& region, std::uint64_t bytes) {
  return {bytes, region.committed_bytes(), region.header->identity.capacity_is_explicit != 0};
}

void check_memory_for(const Region& region, std::uint64_t bytes) {
  if (const auto shortage = find_memory_shortage(growth_of(region, bytes))) {
    throw OutOfPages(*shortage);
  }
}

std::vector<std::uint32_t> list_idle_chunks(const Context& context, std::uint32_t min_age) {
  const Region& region = context.region;
  std::vector<std::uint32_t> idle;
  if (!region.can_punch()) return idle;
  for_each_free_extent(Transaction(context), chunk_size, [&](const Extent& extent) {
    const std::uint64_t begin = round_up(extent.offset, chunk_size) / chunk_size;
    const std::uint64_t end = (extent.offset + extent.size) / chunk_size;
    for_each_used_chunk(region, begin, end, [&](std::uint32_t index) {
      if (is_idle(region, region.chunks[index], min_age)) idle.push_back(index);
    });
  });
  return idle;
}

bool punch_if_idle(const Context& context, std::uint32_t index, std::uint32_t min_age) {
  const Region& region = context.region;
  if (!region.can_punch() || !claim_if_idle(context, index, min_age)) return false;
  Chunk& chunk = region.chunks[index];
  chunk.punches.fetch_add(1);
  critical_window();
  HoldWord outcome = Chunk::partial;
  const Finally end_claim([&] { chunk.state.store(outcome); });
  if (!region.punch(start_of(region, chunk), chunk_size)) return false;
  critical_window();
  chunk.mark.overwrite(Chunk::Mark::given_back);
  outcome = Chunk::empty;
  return true;
}

std::uint64_t recover_stray_pages(const Context& context) {
  const Region& region = context.region;
  if (!region.can_punch() || region.committed_bytes() <= region.recorded_bytes()) return 0;
  for (const std::byte* at = region.heap; (at = region.find_data(at)) != nullptr;) {
    const auto index = static_cast<std::uint32_t>((at - region.heap) / chunk_size);
    raise_chunk_mark(region, index);
    HoldWord state = Chunk::empty;
    region.chunks[index].state.compare_exchange_strong(state, Chunk::partial);
    at = start_of(region, region.chunks[index]) + chunk_size;
  }
  return punch_unused_records(context, region.objects, region.slots.records) +
         punch_unused_records(context, region.slots, region.storages.records) +
         punch_unused_records(context, region.storages, region.overflow.records) +
         punch_unused_records(context, region.overflow, region.extents.records) +
         punch_unused_records(context, region.extents, region.heap);
}

void Pager::prepare(const Context& context, std::uint64_t offset, std::uint64_t size) {
  const Region& region = context.region;
  std::uint64_t commits = 0;
  for (Chunk& chunk : chunks_of(region, offset, size)) {
    std::atomic<std::uint32_t>& mapped = mapped_[index_of(region, chunk)];
    if (chunk.state.load() != Chunk::committed) {
      if (commits++ % chunks_per_check == 0) {
        const std::uint64_t start = index_of(region, chunk) * chunk_size;
        // Counting all the remaining chunks each time would take quadratic time.
        const std::uint64_t end =
            commits == 1 ? offset + size
                         : std::min(offset + size, start + chunks_per_check * chunk_size);
        check_memory_for(region, missing_bytes(region, start, end - start));
      }
      commit_chunk(context, chunk);
    } else if (mapped.load(std::memory_order_relaxed) != chunk.punches.load() + 1) {
      Region::populate(start_of(region, chunk), chunk_size);
    }
    mapped.store(chunk.punches.load() + 1, std::memory_order_relaxed);
  }
}

void Pager::forget_mapped_chunks() noexcept {
  for (std::atomic<std::uint32_t>& mapped : mapped_) {
    if (mapped.load(std::memory_order_relaxed) != 0) mapped.store(0, std::memory_order_relaxed);
  }
}

}  // namespace tensorlease::detail
