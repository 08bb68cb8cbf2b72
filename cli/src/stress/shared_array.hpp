// SPDX-License-Identifier: Apache-2.0
// Memory that the processes of a storm share, outside the domain that is under test.
#pragma once

#include <boost/core/noncopyable.hpp>
#include <sys/mman.h>

#include <cerrno>
#include <cstddef>
#include <span>

#include "tensorlease/core/text.hpp"

namespace tensorlease::cli {

/// An array of zeroed records that is shared with forked children. A page takes memory only once it
/// has been touched.
template <typename Record>
class SharedArray : public std::span<Record>, boost::noncopyable {
 public:
  explicit SharedArray(std::size_t count = 1) : std::span<Record>(map(count), count) {}
  ~SharedArray() { munmap(this->data(), this->size_bytes()); }

  Record* operator->() const noexcept { return this->data(); }

 private:
  static Record* map(std::size_t count) {
    void* pages = mmap(nullptr, count * sizeof(Record), PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) detail::throw_system_error("cannot map the storm's records", errno);
    return static_cast<Record*>(pages);
  }
};

}  // namespace tensorlease::cli
