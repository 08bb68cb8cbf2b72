// SPDX-License-Identifier: Apache-2.0
// Device memory that this process exports, and the pieces that VMM memory is made of.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "memory/records.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::detail {

/// A reference to one allocation of VMM memory.
class VmmChunk {
 public:
  static VmmChunk create(const Gpu& gpu, std::uint64_t size);
  static VmmChunk import(const Fd& descriptor, std::uint64_t size);
  /// The one mapped at `address`. Throws `NotExportable` if that is no VMM memory.
  static VmmChunk at(CUdeviceptr address, std::uint64_t size);
  static std::uint64_t granularity(const Gpu& gpu);

  VmmChunk(VmmChunk&& other) noexcept
      : handle_(other.handle_), size_(std::exchange(other.size_, 0)) {}
  VmmChunk& operator=(VmmChunk&&) = delete;
  ~VmmChunk();

  [[nodiscard]] CUmemGenericAllocationHandle handle() const noexcept { return handle_; }
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }
  /// Throws `NotExportable` if the driver will not give one.
  [[nodiscard]] Fd descriptor() const;

 private:
  VmmChunk(CUmemGenericAllocationHandle handle, std::uint64_t size) noexcept
      : handle_(handle), size_(size) {}

  CUmemGenericAllocationHandle handle_;
  std::uint64_t size_;
};

/// Addresses at which chunks are mapped side by side. Use it with the device's context current.
class VmmRange {
 public:
  VmmRange(const Gpu& gpu, std::uint64_t size);
  ~VmmRange();
  VmmRange(const VmmRange&) = delete;
  VmmRange& operator=(const VmmRange&) = delete;

  /// Maps the next chunk, which the mapping then keeps. The last makes the range accessible.
  void append(const VmmChunk& chunk);
  [[nodiscard]] bool is_complete() const noexcept { return mapped_ == size_; }
  [[nodiscard]] CUdeviceptr base() const noexcept { return base_; }

 private:
  const Gpu& gpu_;
  std::uint64_t size_;
  CUdeviceptr base_ = 0;
  std::uint64_t mapped_ = 0;
  std::vector<std::uint64_t> sizes_;
};

/// A range that others import as a whole. `Exports` guards what changes.
class Block {
 public:
  /// New memory for the pool. Throws `OutOfMemory`.
  static std::shared_ptr<Block> allocate(DomainState& domain, const Gpu& gpu, std::uint64_t size);
  /// Someone's `cuMemAlloc` block.
  static std::shared_ptr<Block> of_allocation(DomainState& domain, const Gpu& gpu, CUdeviceptr base,
                                              std::uint64_t size);
  /// Someone's VMM chunks that cover a range.
  static std::shared_ptr<Block> of_chunks(DomainState& domain, const Gpu& gpu, CUdeviceptr address,
                                          std::uint64_t size);

  Block(DomainState& domain, const Gpu& on) noexcept : gpu(on), domain_(domain) {}
  ~Block();
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  [[nodiscard]] bool covers(CUdeviceptr address, std::uint64_t size) const noexcept {
    return address >= ref.base && address - ref.base <= ref.size &&
           size <= ref.size - (address - ref.base);
  }
  /// Whether the chunks that a range covered are still the ones mapped there.
  [[nodiscard]] bool is_still_mapped(CUdeviceptr address, std::uint64_t size) const;
  [[nodiscard]] bool is_imported() const noexcept;
  void set_retiring(bool retiring) const noexcept;

  const Gpu& gpu;
  BlockRef ref;
  std::vector<VmmChunk> chunks;  ///< someone else's

  std::uint64_t loans = 0;
  Clock::time_point idle_since;
  Timeout patience{};
  /// The last keep-alive, which stops its owner from freeing the block while it is imported.
  std::shared_ptr<void> anchor;
  bool is_pool = false;
  std::map<std::uint64_t, std::uint64_t> free;  ///< in the pool: sizes, by offset

 private:
  void enrol(Route route, CUdeviceptr base, std::uint64_t size);

  DomainState& domain_;
  Hold hold_;
  std::optional<VmmRange> range_;
  CUdeviceptr allocation_ = 0;
  bool deposited_ = false;
};

}  // namespace tensorlease::detail
