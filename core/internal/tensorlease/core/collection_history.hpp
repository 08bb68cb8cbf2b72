// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "tensorlease/core/heap.hpp"
#include "tensorlease/core/wait.hpp"

namespace tensorlease::detail {

/// Notices when this member and another keep collecting one extent from each other.
///
/// Two members that answer each other with new tensors can share one extent for ever. Each finds
/// the other's storage unheld and collects it, so neither ever recycles. One more extent ends that.
/// It is worth its memory only if the allocations come so fast that the cold path's cost shows.
///
/// Thread-safe. All of it is a hint, so every access is relaxed.
class CollectionHistory {
 public:
  /// Notes that an allocation has just got its room by collecting another live member's storage.
  void note_taken_from_another(std::uint64_t footprint) noexcept {
    Last& last = last_[size_class(footprint)];
    last.footprint.store(footprint, std::memory_order_relaxed);
    last.time.store(Clock::now(), std::memory_order_relaxed);
  }

  /// Whether this allocation should grow the heap without collecting first.
  [[nodiscard]] bool should_grow(std::uint64_t footprint) noexcept {
    Last& last = last_[size_class(footprint)];
    if (last.footprint.exchange(0, std::memory_order_relaxed) != footprint) return false;
    const Clock::time_point now = Clock::now();
    return now - last.time.load(std::memory_order_relaxed) < soon &&
           now >= next_growth_.load(std::memory_order_relaxed);
  }

  /// Notes that there was no room to grow, so that finding this out is not repeated at once.
  void note_refusal() noexcept {
    next_growth_.store(Clock::now() + pause_after_refusal, std::memory_order_relaxed);
  }

 private:
  static constexpr std::chrono::milliseconds soon{1};
  static constexpr std::chrono::seconds pause_after_refusal{1};

  struct Last {
    std::atomic<std::uint64_t> footprint;
    std::atomic<Clock::time_point> time;
  };

  std::array<Last, size_classes> last_{};
  std::atomic<Clock::time_point> next_growth_{};
};

}  // namespace tensorlease::detail
