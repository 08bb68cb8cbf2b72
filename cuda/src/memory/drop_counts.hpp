// SPDX-License-Identifier: Apache-2.0
// Tells a block's exporter that importers have dropped holds which they have not released yet, so
// that it knows when waiting may free memory. The counts are only hints.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace tensorlease::detail {

enum class DropStage : std::uint8_t {
  polled,    ///< The hold is released, or the importer has found that its streams are busy.
  released,  ///< The hold is released.
};

/// This class lies in the domain's heap. Its counts wrap around.
class DropCounts {
 public:
  void note_drop() noexcept { ++dropped_; }
  void note(DropStage stage) noexcept {
    std::atomic<std::uint32_t>& count = reached_[static_cast<int>(stage)];
    for (std::uint32_t seen = count.load(); seen != dropped_.load();) {
      if (count.compare_exchange_weak(seen, seen + 1)) break;
    }
  }

  [[nodiscard]] std::uint32_t dropped() const noexcept { return dropped_.load(); }
  [[nodiscard]] bool have_reached(DropStage stage, std::uint32_t drops) const noexcept {
    return static_cast<std::int32_t>(reached_[static_cast<int>(stage)].load() - drops) >= 0;
  }
  /// Stops expecting these drops, so that a dead or stopped importer is waited for only once.
  void give_up_on(DropStage stage, std::uint32_t drops) noexcept {
    if (!have_reached(stage, drops)) reached_[static_cast<int>(stage)].store(drops);
  }

 private:
  std::atomic<std::uint32_t> dropped_{0};
  std::array<std::atomic<std::uint32_t>, 2> reached_{};
};

}  // namespace tensorlease::detail
