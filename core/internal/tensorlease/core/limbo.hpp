// SPDX-License-Identifier: Apache-2.0
// `Limbo`, the list from which a producer recycles the storages that it has dropped.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>

#include "tensorlease/core/holds.hpp"

namespace tensorlease::detail {

/// The storages that this process produced and dropped, oldest first in each size class. They are
/// recycled once their other holders have released them.
///
/// The list is only a hint and has no holds: any member may collect these storages, and losing an
/// entry leaks nothing. This class is not thread-safe.
class Limbo {
 public:
  struct Entry {
    std::uint64_t generation;
    std::uint64_t footprint;
    std::uint32_t slot;
  };

  void remember(const Entry& entry) noexcept;
  /// Recycles a storage of at least `footprint` bytes, and at most a sixteenth more. Returns
  /// nothing if it finds no such storage that is unheld.
  std::optional<Entry> recycle(const Context& context, std::uint64_t footprint) noexcept;
  void clear() noexcept { classes_ = {}; }

 private:
  struct Class {
    std::deque<Entry> entries;
    std::size_t cursor = 0;
  };

  std::array<std::unique_ptr<Class>, size_classes> classes_;
};

}  // namespace tensorlease::detail
