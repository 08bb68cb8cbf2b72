// SPDX-License-Identifier: Apache-2.0
// Maps a sparse file in a way that `mlockall`, core dumps and valgrind do not fill.
#include "memory/mapping.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#if __has_include(<valgrind/valgrind.h>)
#include <valgrind/valgrind.h>
#endif

#include <cerrno>

#include "tensorlease/core/layout.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// The sanitizers replace `munlock` with a function that does nothing.
void unlock_pages(void* address, std::uint64_t size) noexcept {
  syscall(SYS_munlock, address, size);
}

// Returns a multiple of the chunk size from which `size` bytes were free just now, or null.
void* find_aligned_address(std::uint64_t size) noexcept {
  void* room = mmap(nullptr, size + chunk_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return nullptr;
  munmap(room, size + chunk_size);
  return reinterpret_cast<void*>(round_up(reinterpret_cast<std::uintptr_t>(room), chunk_size));
}

// After `mlockall(MCL_FUTURE)` a new mapping is locked, and is filled unless it is inaccessible.
void* map_inaccessible(int fd, std::uint64_t size) noexcept {
  void* whole = mmap(find_aligned_address(size), size, PROT_NONE, MAP_SHARED, fd, 0);
  if (whole != MAP_FAILED) unlock_pages(whole, size);
  if (whole != MAP_FAILED || errno != EAGAIN) return whole;

  // RLIMIT_MEMLOCK refuses so large a locked mapping, but lets an unlocked one grow.
  void* page = mmap(nullptr, 1, PROT_NONE, MAP_SHARED, fd, 0);
  if (page == MAP_FAILED) return page;
  unlock_pages(page, 1);
  whole = mremap(page, 1, size, MREMAP_MAYMOVE);
  if (whole == MAP_FAILED) munmap(page, 1);
  return whole;
}

bool allow(Access access, void* address, std::uint64_t size) noexcept {
  if (access == Access::read_only) return mprotect(address, size, PROT_READ) == 0;
#ifdef RUNNING_ON_VALGRIND
  // The leak check reads every mapping that valgrind knows to be writable. So valgrind is told only
  // that the mapping is readable, which lets stores through too, and the real `mprotect` runs on
  // the real CPU, where valgrind does not see it.
  if (RUNNING_ON_VALGRIND != 0) {
    const auto untraced_mprotect = +[](long /*thread*/, void* start, std::uint64_t length) -> long {
      return mprotect(start, length, PROT_READ | PROT_WRITE);
    };
    return mprotect(address, size, PROT_READ) == 0 &&
           VALGRIND_NON_SIMD_CALL2(untraced_mprotect, address, size) == 0;
  }
#endif
  return mprotect(address, size, PROT_READ | PROT_WRITE) == 0;
}

}  // namespace

void* map_sparse_file(int fd, std::uint64_t size, Access access) {
  void* address = map_inaccessible(fd, size);
  if (address == MAP_FAILED || !allow(access, address, size)) {
    const int error = errno;
    if (address != MAP_FAILED) munmap(address, size);
    throw_system_error(cat("cannot map its ", format_bytes(size),
                           " (raise ulimit -v, or create it with a lower TENSORLEASE_CAPACITY)"),
                       error);
  }
  madvise(address, size, MADV_DONTDUMP);
  return address;
}

}  // namespace tensorlease::detail
