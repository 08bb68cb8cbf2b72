// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>

#include "tensorlease/core/holds.hpp"

namespace tensorlease::detail {

/// The storages that this process produced and dropped, oldest first in each size class, to be
/// recycled once their other holders let go.
///
/// It is only a list of guesses and holds nothing: any member may collect these storages, and
/// forgetting one leaks nothing. Not thread-safe.
class Limbo {
 public:
  struct Entry {
    std::uint64_t generation;
    std::uint64_t footprint;
    std::uint32_t slot;
  };

  void remember(const Entry& entry) noexcept;
  /// Recycles a storage of at least `footprint` bytes, and at most a sixteenth more.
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
