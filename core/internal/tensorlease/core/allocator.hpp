// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <atomic>
#include <cstdint>

#include "tensorlease/core/collection_history.hpp"
#include "tensorlease/core/heap.hpp"
#include "tensorlease/core/holds.hpp"
#include "tensorlease/core/pages.hpp"

namespace tensorlease::detail {

/// What this layer needs from the layer that defines the kinds of named object.
struct ObjectHooks {
  /// Frees what dead members left half done in named objects.
  void (*repair)(const Context& context);
  /// Returns a sentence that names the largest holders of memory, for an error message.
  std::string (*describe_holders)(const Region& region);
  /// The names of all the kinds, in the plural, for an error message.
  const char* kind_names;
};

/// The cold path's policy: when to collect, when to grow, and when to give memory back.
/// Thread-safe.
class Allocator {
 public:
  Allocator(const Region& region, const ObjectHooks& hooks) : pager_(region), hooks_(hooks) {}

  [[nodiscard]] const ObjectHooks& hooks() const noexcept { return hooks_; }

  /// A new storage with committed pages, held by the caller. It grows the file only after looking
  /// for unheld storages, unless `CollectionHistory` says otherwise, and fails only after
  /// reclaiming everything that can be.
  Hold allocate(const Context& context, std::uint64_t size);

  /// Gives back all that nobody holds, and returns how many bytes.
  std::uint64_t trim(const Context& context);

  /// The periodic work: reaping, repair, and giving back idle memory. Every member with a loop
  /// calls this each `sweep_period`, and one of them does it.
  void sweep(const Context& context);

  void after_fork_in_child() noexcept { pager_.forget(); }

 private:
  enum class Pages : std::uint8_t { committed_only, may_grow };

  Hold attempt(const Context& context, std::uint64_t size, Search search, Pages pages);
  Hold attempt_own_pool_first(const Context& context, std::uint64_t size);
  Hold grow_instead_of_collecting(const Context& context, std::uint64_t size);
  void reap_and_repair(const Context& context);

  Pager pager_;
  ObjectHooks hooks_;
  CollectionHistory history_;
  RateLimiter reap_limiter_{std::chrono::milliseconds(100)};
  std::atomic<std::uint32_t> last_tick_{0};
};

inline constexpr std::chrono::milliseconds sweep_period{250};

}  // namespace tensorlease::detail
