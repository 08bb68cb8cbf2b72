// SPDX-License-Identifier: Apache-2.0
// The producer's side of device memory: the pool, exported foreign memory, and limbo.
//
// A storage occupies a slice of a block until the storage has ended. A block without slices is
// idle, and stays exported until its memory is wanted back. Then its importers are asked to close
// it, and it is freed only after they have done so.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>

#include "memory/exported_block.hpp"
#include "tensorlease/cuda.hpp"

namespace tensorlease::detail {

/// The part of a block that one storage occupies, and the keep-alive if the memory is foreign.
struct BlockSlice {
  std::shared_ptr<ExportedBlock> block;  ///< Null if the slice is empty.
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::shared_ptr<void> keep_alive = nullptr;
  cuda::Owner owner = cuda::Owner::caches;
};

/// The blocks that this process exports in one domain. This class is thread-safe. It destroys
/// keep-alives, and makes and frees blocks, outside its mutex.
class Exports {
 public:
  explicit Exports(DomainState& domain) noexcept : domain_(domain) {}
  ~Exports();

  /// Takes a slice from the pool's free ranges. Returns an empty slice if none is large enough.
  BlockSlice take(const Gpu& gpu, std::uint64_t size);
  /// Adds a block to the pool, and takes a slice. Throws `OutOfMemory`.
  BlockSlice grow(const Gpu& gpu, std::uint64_t size);
  /// Makes a slice of foreign memory, and exports the block around it if need be. Throws
  /// `NotExportable`.
  BlockSlice export_foreign(CUdeviceptr address, std::uint64_t size,
                            const std::shared_ptr<void>& keep_alive, cuda::Owner owner);

  /// Releases a slice that no storage occupies.
  void release(BlockSlice slice) noexcept;
  /// Puts a slice in limbo, from which `reclaim` releases it once `storage` has ended.
  void release_after(StorageId storage, BlockSlice slice);
  /// Checks up to `budget` slices in limbo, in rotation, and releases those whose storages have
  /// ended.
  void reclaim(std::size_t budget);
  /// Waits until the holds that importers have dropped so far, in blocks of at least `min_size`
  /// bytes, have reached `stage`. With `gives_up`, later calls do not wait for the same holds.
  void await_drops(DropStage stage, Timeout timeout, bool gives_up, std::uint64_t min_size = 0);

  /// Asks importers to close every idle block.
  void request_all_idle();
  /// Asks importers to close the idle blocks that their owners want to free, or have freed.
  void request_for_owners();
  /// If another member has the block at `base` open, asks importers to close it and all the idle
  /// foreign blocks, since owners free many at once. Returns when that block was first asked for.
  std::optional<Clock::time_point> request_before_free(CUdeviceptr base);
  /// If other members use the allocation at `base`, keeps it until they have closed it. That makes
  /// `deferred_free` if it is null, so that several domains can share it.
  void defer_free(CUdeviceptr base, std::shared_ptr<void>& deferred_free);
  /// Frees the blocks that were asked for and that nobody imports. Returns false if a block that
  /// was asked for after `since` is left, or another thread is still destroying blocks or
  /// keep-alives.
  bool free_closed_blocks(Clock::time_point since = {});

  /// Returns whether other members would lose access to some block if this process left the domain.
  [[nodiscard]] bool needs_this_process();
  [[nodiscard]] bool is_pool(std::uint32_t block);
  [[nodiscard]] std::uint64_t pool_bytes(const Gpu& gpu);

 private:
  /// A device, a size, a block's number and an offset. This order makes the best fit a lower bound.
  using FreeRange = std::tuple<int, std::uint64_t, std::uint32_t, std::uint64_t>;
  struct LimboEntry {
    StorageId storage;
    BlockSlice slice;
  };

  void request_oldest_vmm_blocks();
  ExportedBlock* find_imported(CUdeviceptr base);
  std::shared_ptr<ExportedBlock> find_vmm_block(CUdeviceptr address, std::uint64_t size);
  std::shared_ptr<ExportedBlock> find_or_export(CUdeviceptr address, std::uint64_t size,
                                                std::unique_lock<std::mutex>& lock);
  BlockSlice add_slice_locked(const std::shared_ptr<ExportedBlock>& block, std::uint64_t offset,
                              std::uint64_t size);
  void release_locked(BlockSlice& slice) noexcept;
  template <typename Item>
  void destroy_unlocked(std::vector<Item>& items, std::unique_lock<std::mutex>& lock);
  void add_free_range(ExportedBlock& block, std::uint64_t offset, std::uint64_t size);
  void remove_free_range(ExportedBlock& block, std::uint64_t offset);
  /// Starts the server that hands out the descriptors of foreign VMM memory, if it is not running.
  void serve();
  void answer(const proto::Request& request, int listener, proto::Reply& reply, ReplyFds& fds);

  DomainState& domain_;
  std::mutex mutex_;
  std::map<std::uint32_t, std::shared_ptr<ExportedBlock>> blocks_;  // The key is the number.
  std::set<FreeRange> free_ranges_;
  // These two maps give the numbers of foreign `cuMemAlloc` blocks and of foreign VMM blocks.
  std::map<std::uint64_t, std::uint32_t> by_buffer_id_;
  std::multimap<CUdeviceptr, std::uint32_t> by_base_;
  std::deque<LimboEntry> limbo_;
  // This counts the threads that are destroying blocks or keep-alives outside the mutex.
  std::atomic<int> freeing_{0};
  RateLimiter freed_checks_{std::chrono::milliseconds(500)};

  std::mutex foreign_mutex_;  // It keeps two threads from exporting the same block twice.
  std::unique_ptr<ControlServer> server_;
};

}  // namespace tensorlease::detail
