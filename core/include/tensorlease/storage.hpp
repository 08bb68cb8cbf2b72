// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "tensorlease/export.hpp"

namespace tensorlease {

namespace detail {
struct LocalHold;
struct StorageAccess;
}  // namespace detail

/// Names a storage within its domain. It is the same in every member.
struct StorageId {
  std::uint32_t slot = 0;
  std::uint64_t generation = 0;
  friend constexpr bool operator==(StorageId, StorageId) noexcept = default;
};

/// Untyped shared bytes, aligned to 64 bytes, and to a page from 4 KiB up.
///
/// All of a process's handles to one storage share one hold, released with the last of them or by
/// the process's death. A handle also keeps its process in the domain. As with `std::shared_ptr`,
/// copies may be used and destroyed in any thread and any order, and a move leaves a null handle. A
/// forked child has holds of its own for the handles that it inherits.
class TENSORLEASE_API Storage {
 public:
  /// A null handle: no data and size 0.
  Storage() noexcept = default;
  Storage(const Storage& other) noexcept;
  Storage(Storage&& other) noexcept : hold_(std::exchange(other.hold_, nullptr)) {}
  Storage& operator=(Storage other) noexcept {
    std::swap(hold_, other.hold_);
    return *this;
  }
  ~Storage() {
    if (hold_ != nullptr) release();
  }

  /// The first byte. Throws `DomainError` in a forked child that could not be made a member.
  /// On a device, this is a device address, and it can throw as `cuda::use_on` does.
  [[nodiscard]] std::byte* data() const;
  /// Whether the bytes are on a GPU. A forked child cannot use such a handle that it inherits.
  [[nodiscard]] bool on_device() const noexcept;
  [[nodiscard]] std::size_t size() const noexcept;
  [[nodiscard]] StorageId id() const noexcept;

  explicit operator bool() const noexcept { return hold_ != nullptr; }
  /// True for handles to the same storage, however each reached this process.
  friend bool operator==(const Storage&, const Storage&) noexcept = default;

 private:
  friend struct detail::StorageAccess;
  explicit Storage(detail::LocalHold* hold) noexcept : hold_(hold) {}
  void release() noexcept;

  detail::LocalHold* hold_ = nullptr;
};

}  // namespace tensorlease
