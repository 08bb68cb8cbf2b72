// SPDX-License-Identifier: Apache-2.0
// Telling glibc to keep the pages of a worker's temporaries.
//
// By default glibc unmaps a large allocation when it is freed, and trims the top of its heap, by
// thresholds that depend on the order of earlier calls. Each sample may then fault in new pages.
//
// Torch also asks for aligned memory, which glibc cuts out of a slightly larger chunk. Small
// allocations settle in the scraps on either side, so the freed memory is too small for the next
// request of the same size, and the heap grows. Aligning within a plain chunk leaves no scraps.
#include <boost/container/static_vector.hpp>
#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#include "allocation/allocation.hpp"

namespace tensorlease::python {

namespace {

constexpr std::size_t smallest_reusable = 256 << 10;
// Few other addresses are aligned to this, so few have to be looked up.
constexpr std::uintptr_t alignment = 4096;

constexpr std::uint64_t batches_to_keep_spares = 4;
constexpr std::size_t max_spares = 64;

// Memory from `malloc`, which has room for `size` aligned bytes.
struct Chunk {
  std::byte* start = nullptr;
  std::size_t size = 0;
  std::uint64_t freed_in_batch = 0;
};

struct Chunks {
  // Returns a spare that wastes at most a fifth of itself. If none fits, the oldest is freed, so
  // that spares of other sizes do not pile up.
  Chunk take_spare(std::size_t size) noexcept {
    if (size < always_mapped || spares.empty()) return {};
    const auto fits = [size](const Chunk& chunk) { return chunk.size - size <= size / 4; };
    const auto found = std::ranges::find_if(spares, fits);
    if (found == spares.end()) {
      free_oldest_spare();
      return {};
    }
    const Chunk chunk = *found;
    spares.erase(found);
    return chunk;
  }
  void free_oldest_spare() noexcept {
    std::free(spares.front().start);
    spares.erase(spares.begin());
  }

  // These chunks are in use, and are found by their aligned addresses.
  std::map<void*, Chunk> used;
  // These have been freed, oldest first, and are too large for glibc to keep.
  boost::container::static_vector<Chunk, max_spares> spares;
  std::uint64_t batch_count = 0;
};

constinit std::mutex chunks_mutex;
// This is null unless `keep_freed_pages` has taken effect. It is never destroyed, since a static
// destructor may free a tensor.
constinit std::atomic<Chunks*> all_chunks{nullptr};

}  // namespace

void* allocate_reusably(std::size_t size) noexcept {
  Chunks* chunks = size < smallest_reusable ? nullptr : all_chunks.load();
  if (chunks == nullptr || size > PTRDIFF_MAX - alignment) return nullptr;
  const std::lock_guard lock(chunks_mutex);
  Chunk chunk = chunks->take_spare(size);
  if (chunk.start == nullptr)
    chunk = {static_cast<std::byte*>(std::malloc(size + alignment)), size};
  if (chunk.start == nullptr) return nullptr;
  void* data = chunk.start + -reinterpret_cast<std::uintptr_t>(chunk.start) % alignment;
  try {
    chunks->used.emplace(data, chunk);
    return data;
  } catch (const std::bad_alloc&) {
    std::free(chunk.start);
    return nullptr;
  }
}

bool free_reusable(void* data) noexcept {
  Chunks* chunks = all_chunks.load();
  if (reinterpret_cast<std::uintptr_t>(data) % alignment != 0 || chunks == nullptr) return false;
  const std::lock_guard lock(chunks_mutex);
  const auto entry = chunks->used.extract(data);
  if (!entry) return false;
  const Chunk& chunk = entry.mapped();
  if (chunk.size < always_mapped || chunks->spares.size() == max_spares) {
    std::free(chunk.start);
  } else {
    chunks->spares.push_back({chunk.start, chunk.size, chunks->batch_count});
  }
  return true;
}

#ifdef __GLIBC__

namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): only the thread of a worker's loop calls these
bool is_configured() noexcept {
  for (const char* name : {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_MAX_",
                           "MALLOC_TOP_PAD_"}) {
    if (std::getenv(name) != nullptr) return true;
  }
  const char* variable = std::getenv("GLIBC_TUNABLES");
  const std::string_view tunables = variable == nullptr ? "" : variable;
  for (const char* name : {"malloc.mmap_", "malloc.trim_threshold", "malloc.top_pad"}) {
    if (tunables.find(name) != std::string_view::npos) return true;
  }
  return false;
}

constinit std::uintptr_t first_heap_end = 0;

std::uintptr_t heap_end() noexcept { return reinterpret_cast<std::uintptr_t>(sbrk(0)); }

// A worker inherits the arena of the thread that forked it. Only the main one lies below the break.
bool uses_main_arena() noexcept {
  constexpr std::size_t beyond_thread_cache = 64 << 10;
  void* probe = std::malloc(beyond_thread_cache);
  const bool is_below_break = reinterpret_cast<std::uintptr_t>(probe) < heap_end();
  std::free(probe);
  return is_below_break;
}

}  // namespace

void keep_freed_pages() noexcept {
  if (is_configured()) return;
  constexpr int most_kept_at_top = 1 << 30;
  mallopt(M_MMAP_THRESHOLD, static_cast<int>(always_mapped));
  mallopt(M_TRIM_THRESHOLD, most_kept_at_top);
  // Any other arena unmaps each of its heaps that empties, unless the padding is as large as one.
  constexpr int largest_heap = 64 << 20;
  if (!uses_main_arena()) mallopt(M_TOP_PAD, largest_heap);
  first_heap_end = heap_end();
  if (all_chunks.load() != nullptr) return;
  const auto unlock = [] { chunks_mutex.unlock(); };
  pthread_atfork([] { chunks_mutex.lock(); }, unlock, unlock);
  all_chunks.store(new (std::nothrow) Chunks);
}

void age_kept_pages() noexcept {
  Chunks* chunks = all_chunks.load();
  if (chunks == nullptr) return;
  const std::lock_guard lock(chunks_mutex);
  const std::uint64_t count = ++chunks->batch_count;
  while (!chunks->spares.empty() &&
         count - chunks->spares.front().freed_in_batch > batches_to_keep_spares) {
    chunks->free_oldest_spare();
  }
  // The heap may have grown for work that is done only once, such as parsing an index. Trimming
  // after batches 1, 16, 256 and so on frees that, and makes very few batches fault again.
  constexpr std::uintptr_t much_growth = 128 << 20;
  const bool is_due = std::has_single_bit(count) && std::countr_zero(count) % 4 == 0;
  if (is_due && (!uses_main_arena() || heap_end() > first_heap_end + much_growth)) malloc_trim(0);
}
// NOLINTEND(concurrency-mt-unsafe)

#else

void keep_freed_pages() noexcept {}
void age_kept_pages() noexcept {}

#endif

}  // namespace tensorlease::python
