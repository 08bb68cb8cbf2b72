// SPDX-License-Identifier: Apache-2.0
// What this layer keeps in a domain's heap. Change `layout_version` with any change to it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "driver/driver.hpp"
#include "tensorlease/core/holds.hpp"

namespace tensorlease::detail {

/// How another process gets at a block.
enum class Route : std::uint32_t {
  none,      ///< there is no memory: the storage is empty
  handle,    ///< by its IPC memhandle, while the exporter lives
  exporter,  ///< by asking the exporter for a descriptor of each chunk
  fd_store,  ///< by the descriptor in the domain's descriptor store
};

/// A range of device memory that is imported as a whole. Its exporter and number name it for good.
struct BlockRef {
  HoldWord exporter;
  std::uint32_t number = 0;
  Route route = Route::none;
  std::uint64_t size = 0;
  CUdeviceptr base = 0;  ///< in the exporter
  StorageId record;      ///< of kind `block`; every importer holds it
  CUipcMemHandle handle{};
};

/// The bytes of a storage of kind `block`.
struct BlockRecord {
  std::atomic<std::uint32_t> retiring;  ///< asks importers to close it
};

/// One fence of a storage:  | its sender's id: 12 bits | low bits of the epoch: 20 | number: 32 |
class FencePoint {
 public:
  constexpr FencePoint() noexcept = default;
  constexpr FencePoint(HoldWord sender, std::uint32_t number) noexcept
      : bits_((mark_of(sender) << 32) | number) {}

  [[nodiscard]] constexpr std::uint32_t number() const noexcept {
    return static_cast<std::uint32_t>(bits_);
  }
  [[nodiscard]] constexpr std::uint32_t sender_id() const noexcept {
    return static_cast<std::uint32_t>(bits_ >> 52);
  }
  [[nodiscard]] constexpr bool is_from(HoldWord member) const noexcept {
    return bits_ >> 32 == mark_of(member);
  }
  friend constexpr bool operator==(FencePoint, FencePoint) noexcept = default;

 private:
  static constexpr std::uint64_t mark_of(HoldWord member) noexcept {
    return (std::uint64_t{member.id()} << 20) | (member.serial() & 0xfffff);
  }

  std::uint64_t bits_ = 0;
};
static_assert(std::atomic<FencePoint>::is_always_lock_free && max_members <= 1 << 12);

/// Orders a storage's readers after its writers. See fences.hpp.
struct Fence {
  [[nodiscard]] bool has_passed(FencePoint point) const noexcept {
    return static_cast<std::int32_t>(passed.load() - point.number()) >= 0;
  }

  std::atomic<FencePoint> latest;
  std::atomic<std::uint32_t> passed;  ///< a number; streams write it and wait for it
  std::atomic<std::uint32_t> failed;
  std::atomic<FencePoint> event_point;  ///< the one that `event` stands for; none while it changes
  std::array<std::atomic<std::uint64_t>, sizeof(CUipcEventHandle) / 8> event;
};

/// The bytes of a storage of kind `device`. Only its fence changes after the first send.
struct Descriptor {
  Fence fence{};
  Uuid device{};
  BlockRef block;
  std::uint64_t offset = 0;
};
static_assert(sizeof(Descriptor) == 224);

template <typename Record>
Record& record_at(const Region& region, std::uint32_t slot) noexcept {
  return *reinterpret_cast<Record*>(region.heap + region.storages[slot].offset);
}

}  // namespace tensorlease::detail
