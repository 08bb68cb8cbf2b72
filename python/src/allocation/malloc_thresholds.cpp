// SPDX-License-Identifier: Apache-2.0
// Telling glibc to keep the pages of a worker's temporaries.
//
// By default glibc unmaps a large allocation when it is freed, and trims the top of its heap, by
// thresholds that depend on the order of earlier calls. Each sample may then fault in new pages.
#include <malloc.h>

#include <cstdlib>
#include <string_view>

#include "allocation/allocation.hpp"

namespace tensorlease::python {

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
