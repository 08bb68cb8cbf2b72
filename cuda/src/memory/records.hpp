// SPDX-License-Identifier: Apache-2.0
// The records that this layer keeps in a domain's heap. Any change to their layout needs a new
// `layout_version`.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "driver/driver.hpp"
#include "memory/drop_counts.hpp"
#include "tensorlease/core/holds.hpp"

namespace tensorlease::detail {

/// How another process imports a block.
enum class ImportMethod : std::uint32_t {
  none,          ///< There is no block, because the storage is empty.
  ipc_handle,    ///< It opens the block's CUDA IPC handle, which works while the exporter lives.
  ask_exporter,  ///< It asks the exporter for a descriptor of each of the block's VMM allocations.
  fd_store,      ///< It gets the block's descriptor from the domain's descriptor store.
};

/// Describes a block: a range of device memory that is exported and imported as a whole. No other
/// block ever has the same exporter and number.
struct BlockRef {
  HoldWord exporter;
  std::uint32_t number = 0;
  ImportMethod method = ImportMethod::none;
  std::uint64_t size = 0;
  CUdeviceptr base = 0;  ///< The block's address in the exporter.
  StorageId record;      ///< The storage with the `BlockRecord`. Every importer holds it.
  CUipcMemHandle handle{};
};

/// The contents of a storage of kind `block`.
struct BlockRecord {
  std::atomic<std::uint32_t> close_requested;  ///< The exporter asks importers to close the block.
  DropCounts drops;
};

/// One numbered point of a storage's fence, and the member that added it, in one atomic word:
///   | the sender's id: 12 bits | the low bits of the sender's epoch: 20 | the number: 32 |
class FencePoint {
 public:
  constexpr FencePoint() noexcept = default;
  constexpr FencePoint(HoldWord sender, std::uint32_t number) noexcept
      : bits_((sender_bits(sender) << 32) | number) {}

  [[nodiscard]] constexpr std::uint32_t number() const noexcept {
    return static_cast<std::uint32_t>(bits_);
  }
  [[nodiscard]] constexpr std::uint32_t sender_id() const noexcept {
    return static_cast<std::uint32_t>(bits_ >> 52);
  }
  [[nodiscard]] constexpr bool is_from(HoldWord member) const noexcept {
    return bits_ >> 32 == sender_bits(member);
  }
  friend constexpr bool operator==(FencePoint, FencePoint) noexcept = default;

 private:
  static constexpr std::uint64_t sender_bits(HoldWord member) noexcept {
    return (std::uint64_t{member.id()} << 20) | (member.serial() & 0xfffff);
  }

  std::uint64_t bits_ = 0;
};
static_assert(std::atomic<FencePoint>::is_always_lock_free && max_members <= 1 << 12);

/// Orders a storage's readers after its writers. The protocol is described in ordering/fences.hpp.
struct Fence {
  [[nodiscard]] bool has_passed(FencePoint point) const noexcept {
    return static_cast<std::int32_t>(passed.load() - point.number()) >= 0;
  }
  /// Raises `passed` to `point` from the host.
  void advance_to(FencePoint point) noexcept {
    for (std::uint32_t seen = passed.load();
         static_cast<std::int32_t>(seen - point.number()) < 0;) {
      if (passed.compare_exchange_weak(seen, point.number())) break;
    }
  }

  std::atomic<FencePoint> latest;
  /// The number of the last point that has passed. Streams write this counter and wait for it.
  std::atomic<std::uint32_t> passed;
  /// Set if a point can never pass, so that the storage's elements cannot be trusted.
  std::atomic<std::uint32_t> failed;
  /// The point that the interprocess event in `event` stands for. It is empty while `event`
  /// changes.
  std::atomic<FencePoint> event_point;
  std::array<std::atomic<std::uint64_t>, sizeof(CUipcEventHandle) / 8> event;
};

/// What the heap has for a storage of kind `device`, in place of the elements. Only the fence
/// changes after the first send.
struct DeviceStorageRecord {
  Fence fence{};
  Uuid device{};
  BlockRef block;
  std::uint64_t offset = 0;
};
static_assert(sizeof(DeviceStorageRecord) == 224);

/// Returns the record in the heap extent of the storage in `slot`.
template <typename Record>
Record& record_at(const Region& region, std::uint32_t slot) noexcept {
  return *reinterpret_cast<Record*>(region.heap + region.storages[slot].offset);
}

}  // namespace tensorlease::detail
