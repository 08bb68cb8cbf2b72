// SPDX-License-Identifier: Apache-2.0
// A mapping of a large file that is mostly holes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorlease::detail {

/// A shared, writable mapping of a whole file. Reading a hole commits a page, so the mapping is
/// kept from what would read all of it: core dumps, `mlockall(MCL_FUTURE)` and valgrind's leak
/// check.
class SparseMapping {
 public:
  /// Throws `DomainError`.
  SparseMapping(int fd, std::uint64_t size);
  ~SparseMapping();
  SparseMapping(const SparseMapping&) = delete;
  SparseMapping& operator=(const SparseMapping&) = delete;

  [[nodiscard]] std::byte* data() const noexcept { return static_cast<std::byte*>(address_); }
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }

 private:
  void* address_;
  std::uint64_t size_;
};

}  // namespace tensorlease::detail
