// SPDX-License-Identifier: Apache-2.0
// Committing and punching chunks, in steps that are safe if the member dies between any two.
#include "memory/pages.hpp"

#include <algorithm>

#include "memory/headroom.hpp"
#include "memory/heap.hpp"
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
  region.commit(start_of(region, chunk), chunk_size);
  critical_window();
  chunk.state.store(Chunk::committed);
}

// Marks the lowest suitable chunk from `first` on as being punched by the caller, or returns null.
// A member that allocates in the chunk afterwards waits for the punch to end.
Chunk* claim_free_chunk(const Context& context, std::uint64_t first, std::uint32_t min_age) {
  const Region& region = context.region;
  const Transaction transaction(context);
  const std::uint32_t now = region.header->tick.load();
  const std::uint64_t none = region.chunks.size();
  const std::uint64_t unused_begin = region.header->bottom_chunks_used.load();
  const std::uint64_t unused_end = none - region.header->top_chunks_used.load();
  std::uint64_t found = none;
  for_each_free_extent(transaction, chunk_size, [&](const Extent& extent) {
    const std::uint64_t begin = round_up(extent.offset, chunk_size) / chunk_size;
    const std::uint64_t end = (extent.offset + extent.size) / chunk_size;
    for (std::uint64_t index = std::max(first, begin); index < std::min(end, found); ++index) {
      if (unused_begin <= index && index < unused_end) {
        index = unused_end - 1;
        continue;
      }
      const Chunk& chunk = region.chunks[index];
      const HoldWord state = chunk.state.load();
      if (state != Chunk::empty && chunk.pin == 0 && now - chunk.freed_at >= min_age &&
          !is_being_punched(region, state)) {
        found = index;
      }
    }
  });
  if (found == none) return nullptr;
  region.chunks[found].state.store(context.self);
  return &region.chunks[found];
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

void check_memory_for(const Region& region, std::uint64_t bytes) {
  const Growth growth{bytes, region.committed_bytes(),
                      region.header->identity.capacity_is_explicit != 0};
  if (const auto shortage = find_memory_shortage(growth)) throw OutOfPages(*shortage);
}

std::uint64_t punch_free_chunks(const Context& context, std::uint32_t min_age,
                                std::uint64_t max_chunks) {
  const Region& region = context.region;
  std::uint64_t count = 0;
  for (std::uint64_t first = 0; count < max_chunks && region.can_punch(); ++count) {
    Chunk* chunk = claim_free_chunk(context, first, min_age);
    if (chunk == nullptr) break;
    chunk->punches.fetch_add(1);
    critical_window();
    HoldWord outcome = Chunk::partial;
    const Finally end_claim([&] { chunk->state.store(outcome); });
    if (!region.punch(start_of(region, *chunk), chunk_size)) break;
    critical_window();
    outcome = Chunk::empty;
    first = index_of(region, *chunk) + 1;
  }
  return count * chunk_size;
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
