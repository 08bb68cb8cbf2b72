// SPDX-License-Identifier: Apache-2.0
// Which chunks of the heap are backed by memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "tensorlease/core/region.hpp"

namespace tensorlease::detail {

/// The chunks that a range of the heap touches.
inline std::span<Chunk> chunks_of(const Region& region, std::uint64_t offset, std::uint64_t size) {
  const std::uint64_t first = offset / chunk_size;
  return region.chunks.subspan(first, (offset + size - 1) / chunk_size + 1 - first);
}

/// How much would have to be committed for a range.
std::uint64_t missing_bytes(const Region& region, std::uint64_t offset, std::uint64_t size);

/// Throws `NoPages` if committing that much more could bring the OOM killer.
void check_memory_for(const Region& region, std::uint64_t bytes);

/// Punches out the chunks that have been wholly free for `min_age` ticks and are not pinned, up to
/// `most` of them. Returns how many bytes that was.
std::uint64_t punch_free_chunks(const Context& context, std::uint32_t min_age, std::uint64_t most);

/// Finds the pages that no allocation committed, as a reader of the whole mapping leaves them. It
/// makes their chunks ones to punch, punches those of the registry, and returns how many bytes the
/// latter were.
std::uint64_t recover_stray_pages(const Context& context);

/// Commits chunks, and remembers which of them this process has in its page tables.
class Pager {
 public:
  explicit Pager(const Region& region) : mapped_(region.chunks.size()) {}

  /// Makes a range that the caller holds safe to touch, and free of page faults. Throws `NoPages`.
  void prepare(const Context& context, std::uint64_t offset, std::uint64_t size);
  /// For a forked child, whose page tables start empty.
  void forget() noexcept;

 private:
  // For each chunk, one more than its `punches` when this process mapped it. Only a hint: relaxed.
  std::vector<std::atomic<std::uint32_t>> mapped_;
};

}  // namespace tensorlease::detail
