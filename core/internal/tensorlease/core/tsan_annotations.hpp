// SPDX-License-Identifier: Apache-2.0
// Tells ThreadSanitizer of the order between two threads that runs through another process, which
// it cannot see. For example, one thread releases a storage, another process collects it, and a
// second thread allocates its memory. In other builds these functions do nothing.
#pragma once

#if defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
#endif

namespace tensorlease::detail {

#if defined(__SANITIZE_THREAD__)
inline char other_processes;
#endif

/// Marks the point after which other processes may pass on heap memory that this thread has used.
/// An access after this call is still reported.
inline void annotate_heap_release() noexcept {
#if defined(__SANITIZE_THREAD__)
  __tsan_release(&other_processes);
#endif
}

/// Marks the point at which this thread has reached heap memory that another process may have
/// passed on.
inline void annotate_heap_acquire() noexcept {
#if defined(__SANITIZE_THREAD__)
  __tsan_acquire(&other_processes);
#endif
}

}  // namespace tensorlease::detail
