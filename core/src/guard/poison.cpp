// SPDX-License-Identifier: Apache-2.0
// Decides when a freed storage is safe to poison.
#include "guard/poison.hpp"

#include <algorithm>
#include <cstring>

#include "memory/pages.hpp"
#include "tensorlease/core/tsan_annotations.hpp"

namespace tensorlease::detail {

void poison(std::byte* start, std::uint64_t size) noexcept {
  annotate_heap_acquire();
  std::memset(start, 0xff, size);
}

// This is the scan that recycling makes. A new hold is always a duplicate of a live one, and a hold
// that was added behind the scan changed the state before its source was released.
void poison_if_last(const Region& region, Hold own) noexcept {
  const std::atomic<std::uint64_t>& state = region.slots[own.slot].state;
  const std::uint64_t before = state.load();
  const auto is_another_hold = [&](const SharedWord& word) {
    return &word != own.word && is_live(region, word.load());
  };
  if (find_word(region, own.slot, is_another_hold) != nullptr || state.load() != before) return;
  const StorageRecord& record = region.storages[own.slot];
  poison(region.heap + record.offset, record.size);
}

void poison_retired(const Region& region, const StorageRecord& record) noexcept {
  // Other members wait for the cold lock meanwhile.
  constexpr std::uint64_t most_bytes = std::uint64_t{1} << 20;
  const std::uint64_t size = std::min(record.size.get(), most_bytes);
  // The storage's producer may have failed or died before it had committed the pages.
  const auto is_committed = [](const Chunk& chunk) {
    return chunk.state.load() == Chunk::committed;
  };
  if (size != 0 && std::ranges::all_of(chunks_of(region, record.offset, size), is_committed)) {
    poison(region.heap + record.offset, size);
  }
}

}  // namespace tensorlease::detail
