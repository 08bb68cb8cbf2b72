// SPDX-License-Identifier: Apache-2.0
// Learning from regrowth, reservations, and the choice of the idle chunks that go back.
#include "memory/retention.hpp"

#include <algorithm>
#include <vector>

#include "memory/headroom.hpp"
#include "memory/pages.hpp"

namespace tensorlease::detail {

namespace {

Pressure pressure_on_backing(const Region& region) noexcept {
  const std::uint64_t size = region.size_of_backing().value_or(0);
  const std::uint64_t room = region.room_in_backing().value_or(size);
  if (room < size / 16) return Pressure::severe;
  return room < size / 8 ? Pressure::mild : Pressure::none;
}

Pressure measure_pressure(const Region& region) {
  return std::max(pressure_on_backing(region), find_memory_pressure(growth_of(region, 0)));
}

// Allocations fill the heap from its two ends, so they reach the chunks near an end first.
void sort_by_distance_from_an_end(const Region& region, std::vector<std::uint32_t>& indices) {
  const auto last = static_cast<std::uint32_t>(region.chunks.size() - 1);
  std::ranges::sort(indices, {}, [last](std::uint32_t at) { return std::min(at, last - at); });
}

void want_one_chunk_less(Retention& retention) noexcept {
  std::uint32_t wanted = retention.wanted_chunks.load();
  while (wanted != 0 && !retention.wanted_chunks.compare_exchange_weak(wanted, wanted - 1)) {
  }
  if (wanted == 1) retention.keep_ticks.store(0);
}

}  // namespace

void learn_from_regrowth(const Region& region, Chunk& chunk) noexcept {
  if (chunk.mark != Chunk::Mark::given_back) return;
  chunk.mark.overwrite(Chunk::Mark::none);
  const std::uint32_t pause = region.header->tick.load() - chunk.freed_at;
  if (pause > longest_pause_ticks) return;
  Retention& retention = region.header->retention;
  // The chunk was unused for `idle_ticks` before it was freed, and will be again.
  raise_to(retention.keep_ticks, 2 * pause + idle_ticks);
  retention.wanted_chunks.fetch_add(1);
}

void reserve_chunks(const Region& region, std::uint64_t offset, std::uint64_t size) noexcept {
  region.header->retention.has_reserved.store(1);
  for (Chunk& chunk : chunks_of(region, offset, size)) chunk.mark.overwrite(Chunk::Mark::reserved);
}

bool is_backing_nearly_full(const Region& region) noexcept {
  return pressure_on_backing(region) == Pressure::severe;
}

void reset_retention(const Region& region) noexcept {
  Retention& retention = region.header->retention;
  retention.wanted_chunks.store(0);
  retention.keep_ticks.store(0);
  retention.has_reserved.store(0);
  const auto unmark = [](Chunk& chunk) {
    if (chunk.mark != Chunk::Mark::none) chunk.mark.overwrite(Chunk::Mark::none);
  };
  std::ranges::for_each(region.chunks.first(region.header->bottom_chunks_used.load()), unmark);
  std::ranges::for_each(region.chunks.last(region.header->top_chunks_used.load()), unmark);
}

void punch_unwanted_chunks(const Context& context, std::uint64_t max_chunks) {
  const Region& region = context.region;
  std::vector<std::uint32_t> idle = list_idle_chunks(context, idle_ticks);
  if (idle.empty()) return;
  sort_by_distance_from_an_end(region, idle);

  Retention& retention = region.header->retention;
  std::uint32_t places = retention.wanted_chunks.load();
  const std::uint32_t keep_ticks = retention.keep_ticks.load();
  const bool may_keep = places != 0 || retention.has_reserved.load() != 0;
  const Pressure pressure = may_keep ? measure_pressure(region) : Pressure::none;
  const std::uint32_t now = region.header->tick.load();
  for (const std::uint32_t index : idle) {
    Chunk& chunk = region.chunks[index];
    const bool is_reserved = chunk.mark == Chunk::Mark::reserved;
    const bool is_wanted = !is_reserved && places != 0;
    if (is_reserved && pressure != Pressure::severe) continue;
    if (is_wanted) {
      --places;
      if (pressure == Pressure::none && now - chunk.freed_at < keep_ticks) continue;
    }
    if (!punch_if_idle(context, index, idle_ticks)) continue;
    if (is_wanted) want_one_chunk_less(retention);
    if (--max_chunks == 0) return;
  }
}

}  // namespace tensorlease::detail
