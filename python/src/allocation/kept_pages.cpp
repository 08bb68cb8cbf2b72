// SPDX-License-Identifier: Apache-2.0
// Telling glibc to keep the pages of a worker's temporaries.
//
// By default glibc unmaps a large allocation when it is freed, and trims the top of its heap, by
// thresholds that depend on the order of earlier calls. Each sample may then fault in new pages.
//
// Torch also asks for aligned memory, which glibc cuts out of a slightly larger chunk. Small
// allocations settle in the scraps on either side, so the freed memory is too small for the next
// request of the same size, and the heap grows. Aligning within a plain chunk leaves no scraps.
#include <malloc.h>
#include <pthread.h>

#include <atomic>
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

constinit std::mutex chunks_mutex;
// This has the chunk of each aligned address. It is null before `keep_freed_pages`, and is never
// destroyed, since a static destructor may free a tensor.
constinit std::atomic<std::map<void*, void*>*> chunks{nullptr};

}  // namespace

void* allocate_reusably(std::size_t size) noexcept {
  if (size < smallest_reusable || size > PTRDIFF_MAX - alignment || chunks.load() == nullptr) {
    return nullptr;
  }
  auto* chunk = static_cast<std::byte*>(std::malloc(size + alignment));
  if (chunk == nullptr) return nullptr;
  void* data = chunk + -reinterpret_cast<std::uintptr_t>(chunk) % alignment;
  try {
    const std::lock_guard lock(chunks_mutex);
    chunks.load()->emplace(data, chunk);
    return data;
  } catch (const std::bad_alloc&) {
    std::free(chunk);
    return nullptr;
  }
}

bool free_reusable(void* data) noexcept {
  if (reinterpret_cast<std::uintptr_t>(data) % alignment != 0 || chunks.load() == nullptr) {
    return false;
  }
  std::unique_lock lock(chunks_mutex);
  const auto entry = chunks.load()->extract(data);
  lock.unlock();
  if (entry) std::free(entry.mapped());
  return !entry.empty();
}

#ifdef __GLIBC__

namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): a worker calls this once, as it starts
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

}  // namespace

void keep_freed_pages() noexcept {
  if (chunks.load() == nullptr) {
    const auto unlock = [] { chunks_mutex.unlock(); };
    pthread_atfork([] { chunks_mutex.lock(); }, unlock, unlock);
    chunks.store(new (std::nothrow) std::map<void*, void*>);
  }
  if (is_configured()) return;
  // Larger allocations, and free memory beyond the second limit, still go back to the machine.
  constexpr int largest_kept_allocation = 256 << 20;
  constexpr int most_kept_at_top = 1 << 30;
  constexpr int limit_of_old_glibc = 32 << 20;
  if (mallopt(M_MMAP_THRESHOLD, largest_kept_allocation) == 0) {
    mallopt(M_MMAP_THRESHOLD, limit_of_old_glibc);
  }
  mallopt(M_TRIM_THRESHOLD, most_kept_at_top);
}
// NOLINTEND(concurrency-mt-unsafe)

#else

void keep_freed_pages() noexcept {}

#endif

}  // namespace tensorlease::python
