// SPDX-License-Identifier: Apache-2.0
// A block of device memory that this process exports.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "driver/vmm.hpp"
#include "memory/records.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::detail {

/// A range that other processes import as a whole. It is either a part of the pool or foreign
/// memory, which other code in this process allocated. The mutex of `Exports` guards the public
/// fields.
class ExportedBlock {
 public:
  /// Allocates a block for the pool. Throws `OutOfMemory`.
  static std::shared_ptr<ExportedBlock> allocate(DomainState& domain, const Gpu& gpu,
                                                 std::uint64_t size);
  /// Exports a whole foreign `cuMemAlloc` allocation.
  static std::shared_ptr<ExportedBlock> of_allocation(DomainState& domain, const Gpu& gpu,
                                                      CUdeviceptr base, std::uint64_t size,
                                                      std::uint64_t buffer_id);
  /// Exports the foreign VMM allocations that cover a range.
  static std::shared_ptr<ExportedBlock> of_vmm_range(DomainState& domain, const Gpu& gpu,
                                                     CUdeviceptr address, std::uint64_t size);

  ExportedBlock(DomainState& domain, const Gpu& on) noexcept : gpu(on), domain_(domain) {}
  ~ExportedBlock();

  [[nodiscard]] bool covers(CUdeviceptr address, std::uint64_t size) const noexcept {
    return address >= ref.base && address - ref.base <= ref.size &&
           size <= ref.size - (address - ref.base);
  }
  /// Returns whether this block's VMM allocations are still the ones that are mapped in a range.
  [[nodiscard]] bool is_still_mapped(CUdeviceptr address, std::uint64_t size) const;
  /// Returns whether the owner of a foreign block has freed it, or any part of it.
  [[nodiscard]] bool is_freed() const;
  /// Returns whether another member has the block open.
  [[nodiscard]] bool is_imported() const noexcept;
  [[nodiscard]] DropCounts& drops() const noexcept { return record().drops; }
  /// Asks the importers to close the block, or withdraws that request.
  void request_close(bool requested) noexcept;

  const Gpu& gpu;
  BlockRef ref;
  std::vector<VmmAllocation> vmm_allocations;  ///< Empty unless the block is foreign VMM memory.

  std::uint64_t slice_count = 0;
  Clock::time_point idle_since;
  std::optional<Clock::time_point> close_requested_at;
  bool owner_frees = false;  ///< Whether the last slice was shared with `cuda::Owner::frees`.
  /// The keep-alive of the last slice. It stops the memory's owner from freeing an imported block.
  std::shared_ptr<void> last_keep_alive;
  /// If the owner has freed the block while it was imported, destroying this really frees it.
  std::shared_ptr<void> deferred_free;
  bool is_pool = false;
  /// The sizes of a pool block's free ranges, by offset.
  std::map<std::uint64_t, std::uint64_t> free;

 private:
  [[nodiscard]] BlockRecord& record() const noexcept;
  /// Gives the block its number and its record in the domain.
  void publish(ImportMethod method, CUdeviceptr base, std::uint64_t size);

  DomainState& domain_;
  Hold hold_;
  std::optional<VmmRange> range_;
  CUdeviceptr allocation_ = 0;
  std::uint64_t buffer_id_ = 0;
  bool in_fd_store_ = false;
};

}  // namespace tensorlease::detail
