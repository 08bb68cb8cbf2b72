// SPDX-License-Identifier: Apache-2.0
// Finds the device storage that an address lies in, so that sharing memory which is already in a
// storage gives a view of that storage.
#pragma once

#include <map>
#include <mutex>

#include "driver/driver.hpp"
#include "tensorlease/core/member.hpp"

namespace tensorlease::detail {

/// The pool storages and imported storages that this process has mapped. This class is thread-safe.
class AddressIndex {
 public:
  struct Entry {
    std::uint64_t size;
    CUdeviceptr block_base;
    std::uint64_t block_size;
    StorageId storage;
  };
  /// Several storages can begin at one address, so an entry is removed by its position.
  using Position = std::multimap<CUdeviceptr, Entry>::iterator;

  Position add(CUdeviceptr address, const Entry& entry) {
    const std::lock_guard lock(mutex_);
    return entries_.emplace(address, entry);
  }
  void remove(Position position) noexcept {
    const std::lock_guard lock(mutex_);
    entries_.erase(position);
  }

  /// Returns a storage that `member` holds and that contains the range, and the range's offset in
  /// that storage. The storage is null if there is none.
  std::pair<Storage, std::uint64_t> find(Member& member, CUdeviceptr address, std::uint64_t size) {
    const std::lock_guard lock(mutex_);
    for (auto next = entries_.upper_bound(address); next != entries_.begin();) {
      const auto& [start, entry] = *--next;
      if (address - entry.block_base >= entry.block_size) break;
      const std::uint64_t offset = address - start;
      if (offset >= entry.size || size > entry.size - offset) continue;
      if (Storage storage = member.find(entry.storage)) return {std::move(storage), offset};
    }
    return {};
  }

 private:
  std::mutex mutex_;
  std::multimap<CUdeviceptr, Entry> entries_;
};

}  // namespace tensorlease::detail
