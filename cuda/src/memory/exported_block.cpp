// SPDX-License-Identifier: Apache-2.0
// Allocates or adopts a block, publishes it in the domain, and frees it.
#include "memory/exported_block.hpp"

#include "memory/fd_store.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

std::shared_ptr<ExportedBlock> ExportedBlock::allocate(DomainState& domain, const Gpu& gpu,
                                                       std::uint64_t size) {
  const ContextGuard guard(gpu);
  auto block = std::make_shared<ExportedBlock>(domain, gpu);
  block->is_pool = true;
  if (!gpu.supports_vmm_sharing) {
    // A smaller allocation may share its pages with other allocations, which an export would
    // expose.
    constexpr std::uint64_t min_export_size = std::uint64_t{2} << 20;
    size = round_up(size, min_export_size);
    driver().allocate(&block->allocation_, size);
    block->publish(ImportMethod::ipc_handle, block->allocation_, size);
    return block;
  }
  size = round_up(size, VmmAllocation::granularity(gpu));
  const VmmAllocation allocation = VmmAllocation::create(gpu, size);
  block->range_.emplace(gpu, size).append(allocation);
  block->publish(ImportMethod::fd_store, block->range_->base(), size);
  FdStore(domain).put({block->ref.exporter, block->ref.number}, allocation.descriptor());
  block->in_fd_store_ = true;
  return block;
}

std::shared_ptr<ExportedBlock> ExportedBlock::of_allocation(DomainState& domain, const Gpu& gpu,
                                                            CUdeviceptr base, std::uint64_t size,
                                                            std::uint64_t buffer_id) {
  const ContextGuard guard(gpu);
  auto block = std::make_shared<ExportedBlock>(domain, gpu);
  block->buffer_id_ = buffer_id;
  block->publish(ImportMethod::ipc_handle, base, size);
  return block;
}

std::shared_ptr<ExportedBlock> ExportedBlock::of_vmm_range(DomainState& domain, const Gpu& gpu,
                                                           CUdeviceptr address,
                                                           std::uint64_t size) {
  const ContextGuard guard(gpu);
  auto block = std::make_shared<ExportedBlock>(domain, gpu);
  CUdeviceptr first = 0;
  CUdeviceptr next = address;
  while (next - address < size) {
    CUdeviceptr base = 0;
    std::size_t length = 0;
    if (driver().get_address_range.fails_with(CUDA_ERROR_NOT_FOUND, &base, &length, next)) {
      throw InvalidArgument(cat("only its first ", next - address, " bytes are mapped"));
    }
    if (!block->vmm_allocations.emplace_back(VmmAllocation::at(base, length)).is_shareable()) {
      throw NotExportable("it is VMM memory that was not created for sharing by descriptor");
    }
    if (first == 0) first = base;
    next = base + length;
  }
  // Try an export, so that a failure is reported to the sender rather than to a receiver.
  static_cast<void>(block->vmm_allocations.front().descriptor());
  block->publish(ImportMethod::ask_exporter, first, next - first);
  return block;
}

void ExportedBlock::publish(ImportMethod method, CUdeviceptr base, std::uint64_t size) {
  static constinit std::atomic<std::uint32_t> last_number{0};
  Member& member = domain_.member();
  ref = {member.self(), ++last_number, method, size, base, {}};
  if (method == ImportMethod::ipc_handle &&
      driver().export_memory.fails_with(CUDA_ERROR_INVALID_VALUE, &ref.handle, base)) {
    throw NotExportable("the driver gives no handle for it");
  }
  hold_ = member.allocate_block(size);
  ref.record = {hold_.slot, generation_of(member.region(), hold_.slot)};
  std::construct_at(&record());
}

ExportedBlock::~ExportedBlock() {
  if (in_fd_store_ && slice_count == 0) {
    // After an error, a sweep erases the store's entry once this member has left.
    ignore_errors([this] { FdStore(domain_).erase({ref.exporter, ref.number}); });
  }
  if (allocation_ != 0)
    try_in_context(gpu, [this](const Driver& calls) { calls.free.retry(allocation_); });
  if (hold_.word != nullptr) hold_.release();
}

// The driver cannot reuse the value of a handle that this block has retained. Buffer IDs would be
// cheaper, but are not known to differ between the allocations of one range.
bool ExportedBlock::is_still_mapped(CUdeviceptr address, std::uint64_t size) const {
  std::optional<ContextGuard> guard;
  CUdeviceptr start = ref.base;
  for (const VmmAllocation& allocation : vmm_allocations) {
    if (start + allocation.size() > address && start < address + size) {
      CUmemGenericAllocationHandle now = 0;
      CUresult result = driver().retain_vmm.attempt(&now, to_pointer(start));
      if (result == CUDA_ERROR_INVALID_CONTEXT && !guard) {
        guard.emplace(gpu);
        result = driver().retain_vmm.attempt(&now, to_pointer(start));
      }
      if (result != CUDA_SUCCESS) return false;
      driver().release_vmm.retry(now);
      if (now != allocation.handle()) return false;
    }
    start += allocation.size();
  }
  return true;
}

bool ExportedBlock::is_freed() const {
  if (!vmm_allocations.empty()) return !is_still_mapped(ref.base, ref.size);
  CUpointer_attribute which = CU_POINTER_ATTRIBUTE_BUFFER_ID;
  unsigned long long buffer_id = 0;
  void* into = &buffer_id;
  driver().get_pointer_attributes(1, &which, &into, ref.base);
  return buffer_id != buffer_id_;
}

// A member imports a block only while it holds a storage in that block. So once this function has
// returned false for a block without slices, no importer can appear.
bool ExportedBlock::is_imported() const noexcept {
  bool imported = false;
  for_each_hold(domain_.member().region(), hold_.slot,
                [&](HoldWord holder) { imported |= holder != ref.exporter; });
  return imported;
}

BlockRecord& ExportedBlock::record() const noexcept {
  return record_at<BlockRecord>(domain_.member().region(), hold_.slot);
}

void ExportedBlock::request_close(bool requested) noexcept {
  record().close_requested.store(requested ? 1 : 0);
  close_requested_at =
      requested ? close_requested_at.value_or(Clock::now()) : std::optional<Clock::time_point>();
}

}  // namespace tensorlease::detail
