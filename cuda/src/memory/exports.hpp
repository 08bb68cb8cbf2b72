// SPDX-License-Identifier: Apache-2.0
// The producer's side: the pool, other people's memory, and limbo.
//
// A storage has its memory on loan from a block until the storage has ended. A block without loans
// is idle. After a while it retires: its importers close it, and only then does it go.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>

#include "memory/blocks.hpp"
#include "tensorlease/cuda.hpp"

namespace tensorlease::detail {

struct Loan {
  std::shared_ptr<Block> block;  ///< null for no memory
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::shared_ptr<void> keep_alive = nullptr;
  cuda::Owner owner = cuda::Owner::caches;
};

/// Thread-safe. Keep-alives are destroyed, and blocks made and freed, outside its mutex.
class Exports {
 public:
  explicit Exports(DomainState& domain) noexcept : domain_(domain) {}
  ~Exports();
  Exports(const Exports&) = delete;
  Exports& operator=(const Exports&) = delete;

  /// From the memory that the pool has; with no block if nothing fits.
  Loan take(const Gpu& gpu, std::uint64_t size);
  /// From a new block. Throws `OutOfMemory`.
  Loan grow(const Gpu& gpu, std::uint64_t size);
  /// Of someone else's memory. Throws `NotExportable`.
  Loan borrow(CUdeviceptr address, std::uint64_t size, const std::shared_ptr<void>& keep_alive,
              cuda::Owner owner);

  /// Ends a loan that no storage has.
  void end(Loan loan) noexcept;
  /// Ends a loan once its storage has ended.
  void end_after(StorageId storage, Loan loan);
  /// Looks at up to `budget` of the storages in limbo, in turn.
  void reclaim(std::size_t budget);
  /// Retires the blocks that have been idle for long enough, or all idle ones, and frees those that
  /// nobody imports. False if some still wait for an importer.
  bool retire(bool all_idle);

  /// Whether some memory would be lost to others if this process left the domain.
  [[nodiscard]] bool needs_this_process();
  [[nodiscard]] bool is_pool(std::uint32_t block);
  [[nodiscard]] std::uint64_t pool_bytes(const Gpu& gpu);

 private:
  using Hole = std::tuple<int, std::uint64_t, std::uint32_t, std::uint64_t>;
  struct InLimbo {
    StorageId storage;
    Loan loan;
  };

  Loan take_locked(const Gpu& gpu, std::uint64_t size);
  std::shared_ptr<Block> find_chunks(CUdeviceptr address, std::uint64_t size);
  std::shared_ptr<Block> find_or_export(CUdeviceptr address, std::uint64_t size,
                                        std::unique_lock<std::mutex>& lock);
  Loan lend_locked(const std::shared_ptr<Block>& block, std::uint64_t offset, std::uint64_t size);
  void end_locked(Loan& loan) noexcept;
  void add_hole(Block& block, std::uint64_t offset, std::uint64_t size);
  void remove_hole(Block& block, std::uint64_t offset);
  void serve();
  std::vector<Fd> answer(const proto::Request& request, proto::Reply& reply);

  DomainState& domain_;
  std::mutex mutex_;
  std::map<std::uint32_t, std::shared_ptr<Block>> blocks_;  // by number, as are the next three
  std::set<Hole> holes_;  // the pool's free space: device, size, block, offset
  std::map<std::uint64_t, std::uint32_t> by_buffer_id_;
  std::multimap<CUdeviceptr, std::uint32_t> by_base_;  // those made of someone's chunks
  std::deque<InLimbo> limbo_;
  std::atomic<int> freeing_{0};

  std::mutex borrowing_;  // so that two threads do not export one block twice
  std::unique_ptr<ControlServer> server_;
};

}  // namespace tensorlease::detail
