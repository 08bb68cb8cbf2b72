// SPDX-License-Identifier: Apache-2.0
#include "memory/blocks.hpp"

#include <fcntl.h>

#include <cerrno>

#include "memory/fd_store.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

constexpr auto by_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
// A smaller `cuMemAlloc` block may share pages with others, which exporting it would expose.
constexpr std::uint64_t whole_pages = std::uint64_t{2} << 20;

CUmemAllocationProp shareable_on(const Gpu& gpu) noexcept {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = by_descriptor;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu.ordinal};
  return properties;
}

}  // namespace

std::uint64_t VmmChunk::granularity(const Gpu& gpu) {
  const CUmemAllocationProp properties = shareable_on(gpu);
  std::size_t size = 0;
  driver().get_granularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  return size;
}

VmmChunk VmmChunk::create(const Gpu& gpu, std::uint64_t size) {
  const CUmemAllocationProp properties = shareable_on(gpu);
  CUmemGenericAllocationHandle handle = 0;
  driver().create_chunk(&handle, size, &properties, 0);
  return {handle, size};
}

VmmChunk VmmChunk::import(const Fd& descriptor, std::uint64_t size) {
  CUmemGenericAllocationHandle handle = 0;
  driver().import_chunk(&handle, to_pointer(descriptor.get()), by_descriptor);
  return {handle, size};
}

VmmChunk VmmChunk::at(CUdeviceptr address, std::uint64_t size) {
  CUmemGenericAllocationHandle handle = 0;
  const CUresult result = driver().retain_chunk.attempt(&handle, to_pointer(address));
  if (result == CUDA_ERROR_INVALID_VALUE) {
    throw NotExportable("it is imported from another process, or of a kind that has no handle");
  }
  if (result != CUDA_SUCCESS) driver().retain_chunk.fail(result);
  return {handle, size};
}

// NOLINTNEXTLINE(bugprone-exception-escape): the driver was loaded when the chunk was made
VmmChunk::~VmmChunk() {
  if (size_ != 0) driver().release_chunk.insist(handle_);
}

Fd VmmChunk::descriptor() const {
  // Never call the driver inside the fork gate: its own fork handler may take its lock first. The
  // price is that a fork at this very moment leaves the child a copy of the descriptor.
  int fd = -1;
  const CUresult result = driver().export_chunk.attempt(&fd, handle_, by_descriptor, 0);
  if (result == CUDA_SUCCESS) fcntl(fd, F_SETFD, FD_CLOEXEC);
  Fd descriptor = Fd::from([&] { return result == CUDA_SUCCESS ? fd : -1; });
  if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED) {
    throw NotExportable("it is VMM memory for which the driver gives no descriptor");
  }
  if (result != CUDA_SUCCESS) driver().export_chunk.fail(result);
  if (!descriptor) throw_system_error("cannot keep a descriptor of device memory", errno);
  return descriptor;
}

VmmRange::VmmRange(const Gpu& gpu, std::uint64_t size) : gpu_(gpu), size_(size) {
  driver().reserve_addresses(&base_, size, 0, 0, 0);
}

VmmRange::~VmmRange() {
  clean_up(gpu_, [this](const Driver& calls) {
    CUdeviceptr address = base_;
    for (const std::uint64_t size : sizes_)
      calls.unmap.insist(std::exchange(address, address + size), size);
    calls.free_addresses.insist(base_, size_);
  });
}

void VmmRange::append(const VmmChunk& chunk) {
  sizes_.reserve(std::bit_ceil(sizes_.size() + 1));
  driver().map(base_ + mapped_, chunk.size(), 0, chunk.handle(), 0);
  sizes_.push_back(chunk.size());
  mapped_ += chunk.size();
  if (!is_complete()) return;
  const CUmemAccessDesc access{shareable_on(gpu_).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  driver().set_access(base_, size_, &access, 1);
}

std::shared_ptr<Block> Block::allocate(DomainState& domain, const Gpu& gpu, std::uint64_t size) {
  const Current current(gpu);
  auto block = std::make_shared<Block>(domain, gpu);
  block->is_pool = true;
  if (!gpu.shares_descriptors) {
    size = round_up(size, whole_pages);
    driver().allocate(&block->allocation_, size);
    block->enrol(Route::handle, block->allocation_, size);
    return block;
  }
  size = round_up(size, VmmChunk::granularity(gpu));
  const VmmChunk chunk = VmmChunk::create(gpu, size);
  block->range_.emplace(gpu, size).append(chunk);
  block->enrol(Route::fd_store, block->range_->base(), size);
  FdStore(domain).put({block->ref.exporter, block->ref.number}, chunk.descriptor());
  block->deposited_ = true;
  return block;
}

std::shared_ptr<Block> Block::of_allocation(DomainState& domain, const Gpu& gpu, CUdeviceptr base,
                                            std::uint64_t size) {
  const Current current(gpu);
  auto block = std::make_shared<Block>(domain, gpu);
  block->enrol(Route::handle, base, size);
  return block;
}

std::shared_ptr<Block> Block::of_chunks(DomainState& domain, const Gpu& gpu, CUdeviceptr address,
                                        std::uint64_t size) {
  const Current current(gpu);
  auto block = std::make_shared<Block>(domain, gpu);
  CUdeviceptr first = 0;
  CUdeviceptr next = address;
  while (next - address < size) {
    CUdeviceptr base = 0;
    std::size_t length = 0;
    const CUresult result = driver().get_address_range.attempt(&base, &length, next);
    if (result == CUDA_ERROR_NOT_FOUND) {
      throw InvalidArgument(cat("only its first ", next - address, " bytes are mapped"));
    }
    if (result != CUDA_SUCCESS) driver().get_address_range.fail(result);
    const VmmChunk& chunk = block->chunks.emplace_back(VmmChunk::at(base, length));
    CUmemAllocationProp properties{};
    driver().get_chunk_properties(&properties, chunk.handle());
    if ((properties.requestedHandleTypes & by_descriptor) == 0) {
      throw NotExportable("it is VMM memory that was not created for sharing by descriptor");
    }
    if (first == 0) first = base;
    next = base + length;
  }
  // Better an error here than in a receiver.
  static_cast<void>(block->chunks.front().descriptor());
  block->enrol(Route::exporter, first, next - first);
  return block;
}

void Block::enrol(Route route, CUdeviceptr base, std::uint64_t size) {
  static constinit std::atomic<std::uint32_t> last_number{0};
  Member& member = domain_.member();
  ref = {member.self(), ++last_number, route, size, base, {}};
  if (route == Route::handle) {
    const CUresult result = driver().export_memory.attempt(&ref.handle, base);
    if (result == CUDA_ERROR_INVALID_VALUE)
      throw NotExportable("the driver gives no handle for it");
    if (result != CUDA_SUCCESS) driver().export_memory.fail(result);
  }
  hold_ = member.allocate_block(size);
  ref.record = {hold_.slot, generation_of(member.region(), hold_.slot)};
  set_retiring(false);
}

Block::~Block() {
  try {
    if (deposited_ && loans == 0) {
      FdStore(domain_).erase({ref.exporter, ref.number});
    }
  } catch (const std::exception&) {
    // A sweep discards it once this member has gone.
  }
  if (allocation_ != 0)
    clean_up(gpu, [this](const Driver& calls) { calls.free.insist(allocation_); });
  if (hold_.word != nullptr) hold_.release();
}

// The driver cannot reuse the value of a handle that this block has retained. Buffer IDs would be
// cheaper, but are not known to differ from chunk to chunk.
bool Block::is_still_mapped(CUdeviceptr address, std::uint64_t size) const {
  std::optional<Current> current;
  CUdeviceptr start = ref.base;
  for (const VmmChunk& chunk : chunks) {
    if (start + chunk.size() > address && start < address + size) {
      CUmemGenericAllocationHandle now = 0;
      CUresult result = driver().retain_chunk.attempt(&now, to_pointer(start));
      if (result == CUDA_ERROR_INVALID_CONTEXT && !current) {
        current.emplace(gpu);
        result = driver().retain_chunk.attempt(&now, to_pointer(start));
      }
      if (result != CUDA_SUCCESS) return false;
      driver().release_chunk.insist(now);
      if (now != chunk.handle()) return false;
    }
    start += chunk.size();
  }
  return true;
}

// Importers come only while they hold a storage in the block, so for an idle one, no stays no.
bool Block::is_imported() const noexcept {
  bool imported = false;
  for_each_hold(domain_.member().region(), hold_.slot,
                [&](HoldWord holder) { imported |= holder != ref.exporter; });
  return imported;
}

void Block::set_retiring(bool retiring) const noexcept {
  record_at<BlockRecord>(domain_.member().region(), hold_.slot).retiring.store(retiring ? 1 : 0);
}

}  // namespace tensorlease::detail
