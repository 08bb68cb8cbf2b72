// SPDX-License-Identifier: Apache-2.0
// `Storage`, a handle to untyped shared bytes.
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

/// Identifies a storage within its domain. A storage has the same id in every member.
struct StorageId {
  std::uint32_t slot = 0;
  std::uint64_t generation = 0;
  friend constexpr bool operator==(StorageId, StorageId) noexcept = default;
};

/// A handle to untyped shared bytes. The bytes are aligned to 64, and to a page if there are 4 KiB
/// or more.
///
/// All of a process's handles to one storage share one hold, which is released with the last handle
/// or by the process's death. A handle also keeps its process in the domain. As with
/// `std::shared_ptr`, copies may be used and destroyed in any thread and any order, and a move
/// leaves a null handle. A forked child has holds of its own for the handles that it inherits.
class TENSORLEASE_API Storage {
 public:
  /// Makes a null handle, which has no data and size 0.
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

  /// Returns the address of the first byte. Throws `DomainError` in a forked child that could not
  /// be made a member. For a storage on a device, this returns a device address, and can throw as
  /// `cuda::use_on` does.
  [[nodiscard]] std::byte* data() const;
  /// Returns whether the bytes are on a GPU. A forked child cannot use a GPU handle that it
  /// inherits.
  [[nodiscard]] bool on_device() const noexcept;
  [[nodiscard]] std::size_t size() const noexcept;
  [[nodiscard]] StorageId id() const noexcept;

  explicit operator bool() const noexcept { return hold_ != nullptr; }
  /// Handles are equal if they refer to the same storage, however each reached this process.
  friend bool operator==(const Storage& a, const Storage& b) noexcept {
    return a.hold_ == b.hold_ || a.is_alias_of(b);
  }

 private:
  friend struct detail::StorageAccess;
  explicit Storage(detail::LocalHold* hold) noexcept : hold_(hold) {}
  void release() noexcept;
  // Under TENSORLEASE_GUARD, a write-protected handle has a `LocalHold` of its own.
  [[nodiscard]] bool is_alias_of(const Storage& other) const noexcept;

  detail::LocalHold* hold_ = nullptr;
};

}  // namespace tensorlease
