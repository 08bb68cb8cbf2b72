// SPDX-License-Identifier: Apache-2.0
// A hash table from addresses to indices, which allocates nothing while it has only a few keys.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace tensorlease::python {

/// The map ignores a null key.
class PointerMap {
 public:
  PointerMap() = default;
  PointerMap(const PointerMap&) = delete;
  PointerMap& operator=(const PointerMap&) = delete;
  ~PointerMap() = default;

  [[nodiscard]] std::optional<std::uint32_t> find(const void* key) const noexcept {
    const Cell& cell = cell_for(cells_, key);
    return cell.key == nullptr ? std::nullopt : std::optional(cell.index);
  }

  /// Adds a key. A key that is already in the map keeps its index.
  void insert(const void* key, std::uint32_t index) {
    Cell& cell = cell_for(cells_, key);
    if (key == nullptr || cell.key != nullptr) return;
    cell = {key, index};
    if (++count_ * 3 > cells_.size() * 2) grow();
  }

 private:
  struct Cell {
    const void* key = nullptr;
    std::uint32_t index = 0;
  };

  // Returns the cell that has `key`, or else the free cell where the key belongs.
  static Cell& cell_for(std::span<Cell> cells, const void* key) noexcept {
    constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    for (std::size_t at = (reinterpret_cast<std::uintptr_t>(key) * golden_ratio) >> 32;; ++at) {
      Cell& cell = cells[at & (cells.size() - 1)];
      if (cell.key == key || cell.key == nullptr) return cell;
    }
  }

  void grow() {
    std::vector<Cell> larger(cells_.size() * (allocated_.empty() ? 16 : 2));
    for (const Cell& cell : cells_) {
      if (cell.key != nullptr) cell_for(larger, cell.key) = cell;
    }
    allocated_ = std::move(larger);
    cells_ = allocated_;
  }

  std::array<Cell, 16> inline_{};
  std::vector<Cell> allocated_;
  std::span<Cell> cells_ = inline_;
  std::size_t count_ = 0;
};

}  // namespace tensorlease::python
