// SPDX-License-Identifier: Apache-2.0
// The consumer's side of device memory: the blocks of other processes, each opened only once.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "driver/vmm.hpp"
#include "memory/records.hpp"
#include "memory/resource_cache.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::detail {

/// Another process's block, mapped in this process. The import holds the block's record, so that
/// the exporter frees the block only after the import has been closed.
class ImportedBlock {
 public:
  ImportedBlock(DomainState& domain, const Gpu& gpu, const BlockRef& block) noexcept
      : domain_(domain), gpu_(gpu), block_(block) {}
  ~ImportedBlock();

  [[nodiscard]] CUdeviceptr base() const noexcept { return range_ ? range_->base() : ipc_address_; }
  /// Returns the counts of `BlockRecord`, or private ones if that record is gone.
  [[nodiscard]] DropCounts& drops() noexcept;

 private:
  friend class ImportCache;

  void hold_record();
  void map_from_fd_store();
  void map_from_exporter();
  /// Returns whether the exporter has ended, or has asked for the block to be closed.
  [[nodiscard]] bool is_unwanted() const noexcept;

  DomainState& domain_;
  const Gpu& gpu_;
  BlockRef block_;
  Hold hold_;
  CUdeviceptr ipc_address_ = 0;
  std::optional<VmmRange> range_;
  DropCounts unseen_drops_;
};

/// The imports of one member, by exporter and block number. Unlike addresses and pids, those keys
/// are never reused.
class ImportCache : public ResourceCache<std::pair<std::uint64_t, std::uint32_t>, ImportedBlock> {
 public:
  explicit ImportCache(DomainState& domain) noexcept : domain_(domain) {}

  /// Returns the import of a block in which the caller holds a storage. Throws `ProducerGone` if
  /// the block has ended with its exporter.
  std::shared_ptr<ImportedBlock> open(const Gpu& gpu, const BlockRef& block);
  /// Closes the idle imports whose exporters have ended, or have asked for that.
  void evict_unwanted() { evict(std::mem_fn(&ImportedBlock::is_unwanted)); }

 private:
  CUdeviceptr open_handle(const BlockRef& block);

  DomainState& domain_;
};

}  // namespace tensorlease::detail
