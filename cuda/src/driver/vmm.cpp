// SPDX-License-Identifier: Apache-2.0
// Creates, exports, imports and maps VMM allocations.
#include "driver/vmm.hpp"

#include <fcntl.h>

#include <bit>
#include <cerrno>

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

constexpr auto fd_handle_type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemAllocationProp shareable_on(const Gpu& gpu) noexcept {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = fd_handle_type;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu.ordinal};
  return properties;
}

}  // namespace

std::uint64_t VmmAllocation::granularity(const Gpu& gpu) {
  const CUmemAllocationProp properties = shareable_on(gpu);
  std::size_t size = 0;
  driver().get_granularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  return size;
}

VmmAllocation VmmAllocation::create(const Gpu& gpu, std::uint64_t size) {
  const CUmemAllocationProp properties = shareable_on(gpu);
  CUmemGenericAllocationHandle handle = 0;
  driver().create_vmm(&handle, size, &properties, 0);
  return {handle, size};
}

VmmAllocation VmmAllocation::import(const Fd& descriptor, std::uint64_t size) {
  CUmemGenericAllocationHandle handle = 0;
  driver().import_vmm(&handle, to_pointer(descriptor.get()), fd_handle_type);
  return {handle, size};
}

VmmAllocation VmmAllocation::at(CUdeviceptr address, std::uint64_t size) {
  CUmemGenericAllocationHandle handle = 0;
  if (driver().retain_vmm.fails_with(CUDA_ERROR_INVALID_VALUE, &handle, to_pointer(address))) {
    throw NotExportable("it is imported from another process, or of a kind that has no handle");
  }
  return {handle, size};
}

// NOLINTNEXTLINE(bugprone-exception-escape): the driver was loaded when the object was made
VmmAllocation::~VmmAllocation() {
  if (size_ != 0) driver().release_vmm.retry(handle_);
}

bool VmmAllocation::is_shareable() const {
  CUmemAllocationProp properties{};
  driver().get_vmm_properties(&properties, handle_);
  return (properties.requestedHandleTypes & fd_handle_type) != 0;
}

Fd VmmAllocation::descriptor() const {
  // Never call the driver inside the fork gate: the driver's own fork handler may take the driver's
  // lock first. The price is that a fork at this very moment leaves the child a copy of the
  // descriptor.
  int fd = -1;
  const CUresult result = driver().export_vmm.attempt(&fd, handle_, fd_handle_type, 0);
  if (result == CUDA_SUCCESS) fcntl(fd, F_SETFD, FD_CLOEXEC);
  Fd descriptor = Fd::from([&] { return result == CUDA_SUCCESS ? fd : -1; });
  if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED) {
    throw NotExportable("it is VMM memory for which the driver gives no descriptor");
  }
  if (result != CUDA_SUCCESS) driver().export_vmm.fail(result);
  if (!descriptor) throw_system_error("cannot keep a descriptor of device memory", errno);
  return descriptor;
}

VmmRange::VmmRange(const Gpu& gpu, std::uint64_t size) : gpu_(gpu), size_(size) {
  driver().reserve_addresses(&base_, size, 0, 0, 0);
}

VmmRange::~VmmRange() {
  try_in_context(gpu_, [this](const Driver& calls) {
    CUdeviceptr address = base_;
    for (const std::uint64_t size : sizes_)
      calls.unmap.retry(std::exchange(address, address + size), size);
    calls.free_addresses.retry(base_, size_);
  });
}

void VmmRange::append(const VmmAllocation& allocation) {
  sizes_.reserve(std::bit_ceil(sizes_.size() + 1));
  driver().map(base_ + mapped_, allocation.size(), 0, allocation.handle(), 0);
  sizes_.push_back(allocation.size());
  mapped_ += allocation.size();
  if (!is_complete()) return;
  const CUmemAccessDesc access{shareable_on(gpu_).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  driver().set_access(base_, size_, &access, 1);
}

}  // namespace tensorlease::detail
