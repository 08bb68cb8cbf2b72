// SPDX-License-Identifier: Apache-2.0
// Commits the heap's chunks, so that they are backed by memory, and punches them out again.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "memory/headroom.hpp"
#include "memory/heap.hpp"
#include "tensorlease/core/region.hpp"

namespace tensorlease::detail {

/// Returns the chunks that a range of the heap touches.
inline std::span<Chunk> chunks_of(const Region& region, std::uint64_t offset, std::uint64_t size) {
  const std::uint64_t first = offset / chunk_size;
  return region.chunks.subspan(first, (offset + size - 1) / chunk_size + 1 - first);
}

/// Returns how many bytes would have to be committed for a range.
std::uint64_t missing_bytes(const Region& region, std::uint64_t offset, std::uint64_t size);

/// Finds a place in the main pool whose pages are all committed, or returns nothing. A small
/// storage gets only reserved chunks, since it would keep any other chunk from going back.
std::optional<Fit> find_committed_fit(const Transaction& transaction, Footprint need);

/// Describes this domain's request to commit `bytes` more.
Growth growth_of(const Region& region, std::uint64_t bytes);

/// Throws `OutOfPages` if committing `bytes` more could trigger the OOM killer.
void check_memory_for(const Region& region, std::uint64_t bytes);

/// Lists the idle chunks that could be punched out. A chunk is idle if it has pages, has been
/// wholly free for `min_age` ticks, and is not pinned.
std::vector<std::uint32_t> list_idle_chunks(const Context& context, std::uint32_t min_age);

/// Punches out a chunk if it is still idle, and returns whether it did.
bool punch_if_idle(const Context& context, std::uint32_t index, std::uint32_t min_age);

/// Finds the pages that no allocation committed, such as those that a reader of the whole mapping
/// leaves. In the heap, it marks their chunks to be punched later. In the registry, it punches the
/// pages, and returns how many bytes those were.
std::uint64_t recover_stray_pages(const Context& context);

/// Commits chunks, and remembers which of them this process has in its page tables.
class Pager {
 public:
  explicit Pager(const Region& region) : mapped_(region.chunks.size()) {}

  /// Makes a range that the caller holds safe to touch, and free of page faults. Throws
  /// `OutOfPages`.
  void prepare(const Context& context, std::uint64_t offset, std::uint64_t size);
  /// A forked child calls this, since its page tables start empty.
  void forget_mapped_chunks() noexcept;

 private:
  // For each chunk, this has one more than the chunk's `punches` when this process mapped it. It is
  // only a hint, so the accesses are relaxed.
  std::vector<std::atomic<std::uint32_t>> mapped_;
};

}  // namespace tensorlease::detail
