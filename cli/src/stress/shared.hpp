// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <cstddef>
#include <span>

#include "tensorlease/core/text.hpp"

namespace tensorlease::cli {

/// Zeroed records that forked children share, apart from any domain. Pages count once touched.
template <typename Record>
class Shared : public std::span<Record> {
 public:
  explicit Shared(std::size_t count = 1) : std::span<Record>(map(count), count) {}
  ~Shared() { munmap(this->data(), this->size_bytes()); }
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;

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
