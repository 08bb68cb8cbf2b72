// SPDX-License-Identifier: Apache-2.0
// Owners of the driver's virtual memory management (VMM) objects. A VMM allocation is physical
// memory without an address, which can be shared as a file descriptor and mapped into a range.
#pragma once

#include <utility>
#include <vector>

#include "driver/driver.hpp"
#include "tensorlease/core/fd.hpp"

namespace tensorlease::detail {

/// A reference to one VMM allocation, which lives while it has a reference, a mapping or a
/// descriptor.
class VmmAllocation {
 public:
  static VmmAllocation create(const Gpu& gpu, std::uint64_t size);
  static VmmAllocation import(const Fd& descriptor, std::uint64_t size);
  /// Returns the allocation that is mapped at `address`. Throws `NotExportable` if the address is
  /// not in VMM memory.
  static VmmAllocation at(CUdeviceptr address, std::uint64_t size);
  /// Returns the number of which every allocation's size must be a multiple.
  static std::uint64_t granularity(const Gpu& gpu);

  VmmAllocation(VmmAllocation&& other) noexcept
      : handle_(other.handle_), size_(std::exchange(other.size_, 0)) {}
  ~VmmAllocation();

  [[nodiscard]] CUmemGenericAllocationHandle handle() const noexcept { return handle_; }
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }
  /// Returns whether the allocation was created for sharing by file descriptor.
  [[nodiscard]] bool is_shareable() const;
  /// Exports the allocation. Throws `NotExportable` if the driver gives no descriptor for it.
  [[nodiscard]] Fd descriptor() const;

 private:
  VmmAllocation(CUmemGenericAllocationHandle handle, std::uint64_t size) noexcept
      : handle_(handle), size_(size) {}

  CUmemGenericAllocationHandle handle_;
  std::uint64_t size_;
};

/// A reserved range of addresses in which allocations are mapped side by side. The device's context
/// must be current when the range is constructed or appended to.
class VmmRange : boost::noncopyable {
 public:
  VmmRange(const Gpu& gpu, std::uint64_t size);
  ~VmmRange();

  /// Maps the next allocation, which the mapping then keeps alive. The range becomes accessible
  /// when it is complete.
  void append(const VmmAllocation& allocation);
  [[nodiscard]] bool is_complete() const noexcept { return mapped_ == size_; }
  [[nodiscard]] CUdeviceptr base() const noexcept { return base_; }

 private:
  const Gpu& gpu_;
  std::uint64_t size_;
  CUdeviceptr base_ = 0;
  std::uint64_t mapped_ = 0;
  std::vector<std::uint64_t> sizes_;
};

}  // namespace tensorlease::detail
