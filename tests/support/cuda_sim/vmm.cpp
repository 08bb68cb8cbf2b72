// SPDX-License-Identifier: Apache-2.0
// Simulates virtual memory management. A shareable handle is a descriptor of the block's file, and
// a fabric handle says where its exporter has that file open.
#include <fcntl.h>

#include <cstring>

#include "support/cuda_sim/memory.hpp"

namespace cuda_sim {
namespace {

using Handle = CUmemGenericAllocationHandle;

struct Held {
  std::shared_ptr<Block> block;
  int references = 0;
};

struct FabricHandle {
  std::uint64_t block_id;
  pid_t pid;
  int fd;
};
static_assert(sizeof(FabricHandle) <= sizeof(CUmemFabricHandle));

std::shared_ptr<Block> import_fabric(const void* bytes) {
  expect(driver.switches.fabric != 0, CUDA_ERROR_NOT_PERMITTED);
  expect(bytes != nullptr);
  FabricHandle handle{};
  std::memcpy(&handle, bytes, sizeof handle);
  const int fd = open_theirs(handle.pid, handle.fd);
  expect(fd >= 0, CUDA_ERROR_INVALID_HANDLE);
  auto block = std::make_shared<Block>(fd);
  expect(block->header().id == handle.block_id, CUDA_ERROR_INVALID_HANDLE);
  return block;
}

std::shared_ptr<Block> import_descriptor(std::uintptr_t number) {
  expect(number <= INT32_MAX);
  const int copy = ::fcntl(static_cast<int>(number), F_DUPFD_CLOEXEC, 0);
  expect(copy >= 0, CUDA_ERROR_OPERATING_SYSTEM);
  return std::make_shared<Block>(copy);
}

std::map<Handle, Held>& handles() { return lasting<std::map<Handle, Held>>(); }

Handle hold(std::shared_ptr<Block> block, Handle handle = new_id()) {
  handles()[handle].block = std::move(block);
  ++handles()[handle].references;
  return handle;
}

Held& find(Handle handle) {
  const auto found = handles().find(handle);
  if (found == handles().end())
    diagnose("allocation handle %llu was released, or never existed", handle);
  return found->second;
}

std::size_t granularity() {
  expect(driver.switches.vmm != 0, CUDA_ERROR_NOT_SUPPORTED);
  return static_cast<std::size_t>(driver.switches.granularity_kib) << 10;
}

int device_at(const CUmemLocation& location) {
  expect(location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  return device_of(location.id);
}

int device_for(const CUmemAllocationProp* properties) {
  expect(out(properties).type == CU_MEM_ALLOCATION_TYPE_PINNED);
  return device_at(properties->location);
}

// Returns the mappings that make up exactly these addresses.
std::vector<Range*> whole_mappings(CUdeviceptr base, std::size_t size) {
  std::vector<Range*> found;
  CUdeviceptr at = base;
  while (at - base < size) {
    Range& range = existing_range_at(at);
    expect(range.kind == Range::Kind::vmm && range.base == at);
    found.push_back(&range);
    at += range.size;
  }
  expect(size > 0 && at - base == size);
  return found;
}

}  // namespace

std::int64_t count_handles(std::string_view kind) {
  return kind == "handles" ? std::ssize(handles()) : -1;
}

}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return api(Needs::init, [&] {
    device_for(properties);
    out(size) = granularity();
  });
}

CUresult cuMemCreate(Handle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
  return api(Needs::no_fault, [&] {
    expect(handle != nullptr && size % granularity() == 0 && size > 0 && flags == 0);
    const int device = device_for(properties);
    const bool wants_fabric = (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) != 0;
    expect(!wants_fabric || driver.switches.fabric != 0, CUDA_ERROR_NOT_PERMITTED);
    auto block = std::make_shared<Block>(device, size);
    block->header().handle_types = properties->requestedHandleTypes;
    *handle = hold(std::move(block));
  });
}

CUresult cuMemRelease(Handle handle) {
  return api(Needs::init, [&] {
    if (--find(handle).references == 0) handles().erase(handle);
  });
}

CUresult cuMemRetainAllocationHandle(Handle* handle, void* address) {
  return api(Needs::init, [&] {
    const Range& range = existing_range_at(reinterpret_cast<CUdeviceptr>(address));
    expect(handle != nullptr && range.kind == Range::Kind::vmm);
    *handle = hold(range.block, range.link);
  });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties, Handle handle) {
  return api(Needs::init, [&] {
    const Block::Header& header = find(handle).block->header();
    out(properties) = {};
    properties->type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties->requestedHandleTypes = header.handle_types;
    properties->location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal_of(header.device)};
  });
}

CUresult cuMemExportToShareableHandle(void* shared, Handle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
  return api(Needs::no_fault, [&] {
    const Block& block = *find(handle).block;
    expect(shared != nullptr && flags == 0 && (block.header().handle_types & type) != 0);
    expect(!block.imported || driver.switches.reexport_vmm != 0);
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
      const FabricHandle fabric{block.header().id, driver.pid, block.file.fd};
      std::memset(shared, 0, sizeof(CUmemFabricHandle));
      std::memcpy(shared, &fabric, sizeof fabric);
      return;
    }
    expect(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED);
    // Close-on-exec is left to the caller.
    const int copy = ::fcntl(block.file.fd, F_DUPFD, 0);
    expect(copy >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    *static_cast<int*>(shared) = copy;
  });
}

CUresult cuMemImportFromShareableHandle(Handle* handle, void* shared,
                                        CUmemAllocationHandleType type) {
  return api(Needs::no_fault, [&] {
    const bool is_fabric = type == CU_MEM_HANDLE_TYPE_FABRIC;
    expect(
        driver.switches.vmm != 0 && (is_fabric || type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
        CUDA_ERROR_NOT_SUPPORTED);
    expect(handle != nullptr);
    auto block = is_fabric ? import_fabric(shared)
                           : import_descriptor(reinterpret_cast<std::uintptr_t>(shared));
    expect(ordinal_of(block->header().device) >= 0, CUDA_ERROR_INVALID_DEVICE);
    expect(driver.switches.vmm_survives != 0 || alive(block->header().creator),
           static_cast<CUresult>(driver.switches.dead_open_error));
    *handle = hold(std::move(block));
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment,
                             CUdeviceptr /*hint*/, unsigned long long flags) {
  return api(Needs::init, [&] {
    expect(address != nullptr && size % granularity() == 0 && size > 0 && flags == 0);
    expect((alignment & (alignment - 1)) == 0);
    *address = reserve(size, std::max(alignment, granularity()), true);
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return api(Needs::init, [&] {
    const auto& [base, reservation] = out(entry_at(reservations(), address));
    expect(base == address && reservation.size == size && reservation.by_caller);
    expect(!overlaps_a_range(address, size));
    reservations().erase(address);
  });
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, Handle handle,
                  unsigned long long flags) {
  return api(Needs::no_fault, [&] {
    const auto& block = find(handle).block;
    const auto& [base, reservation] = out(entry_at(reservations(), address));
    expect(address % granularity() == 0 && size % granularity() == 0 && size > 0 && flags == 0);
    expect(offset == 0 && size == block->size(), CUDA_ERROR_NOT_SUPPORTED);
    expect(reservation.by_caller && address + size <= base + reservation.size);
    expect(!overlaps_a_range(address, size));
    add_range({Range::Kind::vmm, address, size, block->data(), block->header().device, block, 0, 0,
               handle});
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return api(Needs::init, [&] {
    for (const Range* range : whole_mappings(address, size)) {
      require_unused(*range, "cuMemUnmap");
      ranges().erase(CUdeviceptr{range->base});
    }
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* grants,
                        size_t count) {
  return api(Needs::no_fault, [&] {
    expect(grants != nullptr && count > 0);
    for (Range* range : whole_mappings(address, size)) {
      for (const CUmemAccessDesc* grant = grants; grant != grants + count; ++grant) {
        const int device = device_at(grant->location);
        expect(device == range->device || driver.switches.peer_access != 0,
               CUDA_ERROR_INVALID_DEVICE);
        range->readers &= ~bit(device);
        range->writers &= ~bit(device);
        if (grant->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) range->readers |= bit(device);
        if (grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) range->writers |= bit(device);
      }
    }
  });
}
