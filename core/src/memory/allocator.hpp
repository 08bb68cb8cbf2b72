// SPDX-License-Identifier: Apache-2.0
// The slow path of allocation, which runs when limbo has nothing to recycle, and the periodic
// sweep.
#pragma once

#include "memory/heap.hpp"
#include "memory/pages.hpp"
#include "tensorlease/core/member.hpp"

namespace tensorlease::detail {

/// Notices when this member and another keep collecting one extent from each other.
///
/// Two members that answer each other with new tensors can share one extent for ever. Each finds
/// the other's storage unheld and collects it, so neither ever recycles. Growing the heap by one
/// extent ends that. The extent is worth its memory only if allocations come so fast that the slow
/// path's cost shows.
///
/// This class is thread-safe. Its state is only a hint, so every access is relaxed.
class CollectionHistory {
 public:
  /// Records that an allocation has just found room by collecting another live member's storage.
  void note_taken_from_another(std::uint64_t footprint) noexcept {
    Collection& last = last_[size_class(footprint)];
    last.footprint.store(footprint, std::memory_order_relaxed);
    last.time.store(Clock::now(), std::memory_order_relaxed);
  }

  /// Returns whether this allocation should grow the heap without collecting first.
  [[nodiscard]] bool should_grow(std::uint64_t footprint) noexcept {
    Collection& last = last_[size_class(footprint)];
    if (last.footprint.exchange(0, std::memory_order_relaxed) != footprint) return false;
    const Clock::time_point now = Clock::now();
    return now - last.time.load(std::memory_order_relaxed) < max_interval &&
           now >= next_growth_.load(std::memory_order_relaxed);
  }

  /// Records that the heap had no room to grow, so that growing is not tried again at once.
  void note_refusal() noexcept {
    next_growth_.store(Clock::now() + pause_after_refusal, std::memory_order_relaxed);
  }

 private:
  static constexpr std::chrono::milliseconds max_interval{1};
  static constexpr std::chrono::seconds pause_after_refusal{1};

  struct Collection {
    std::atomic<std::uint64_t> footprint;
    std::atomic<Clock::time_point> time;
  };

  std::array<Collection, size_classes> last_{};
  std::atomic<Clock::time_point> next_growth_{};
};

/// Decides when to collect, when to grow, and when to give memory back. This class is thread-safe.
class Allocator {
 public:
  Allocator(const Region& region, const ObjectHooks& hooks) : pager_(region), hooks_(hooks) {}

  /// Returns the caller's hold on a new storage with committed pages. The file grows only after a
  /// search for unheld storages, unless `CollectionHistory` says otherwise. The call fails only
  /// after it has reclaimed everything that can be reclaimed.
  Hold allocate(const Context& context, std::uint64_t size);

  /// Commits `size` free bytes in one piece, and marks their chunks as reserved.
  void reserve(const Context& context, std::uint64_t size);

  /// Gives back all the memory that nobody holds, and returns how many bytes that was. It also ends
  /// every reservation, and forgets what regrowth has taught.
  std::uint64_t trim(const Context& context);

  /// Does the periodic work: reaping, repair, and giving back idle memory. Every member with a
  /// background thread calls this each `sweep_period`, and one of those members does the work.
  void sweep(const Context& context);

  void after_fork_in_child() noexcept { pager_.forget_mapped_chunks(); }

 private:
  enum class Pages : std::uint8_t { committed_only, may_grow };

  Hold find_room(const Context& context, std::uint64_t size, std::string_view verb);
  std::uint64_t give_back_all(const Context& context);
  Hold attempt(const Context& context, std::uint64_t size, Search search, Pages pages);
  Hold prepare_pages(const Context& context, Hold hold, std::uint64_t missing);
  Hold attempt_in_kept_chunks(const Context& context, std::uint64_t size);
  Hold attempt_own_pool_first(const Context& context, std::uint64_t size);
  Hold grow_instead_of_collecting(const Context& context, std::uint64_t size);
  void reap_and_repair(const Context& context);

  Pager pager_;
  const ObjectHooks& hooks_;
  CollectionHistory history_;
  RateLimiter reap_limiter_{std::chrono::milliseconds(100)};
  std::atomic<std::uint32_t> last_tick_{0};
};

}  // namespace tensorlease::detail
