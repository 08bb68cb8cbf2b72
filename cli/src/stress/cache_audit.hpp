// SPDX-License-Identifier: Apache-2.0
// Checks the values that a cache returns, and compares its statistics with them and its capacity.
#pragma once

#include <optional>
#include <span>

#include "stress/storm.hpp"
#include "tensorlease/cache.hpp"

namespace tensorlease::cli {

/// Returns the label of the value that is put under `key` with this id in the delivery table.
std::uint64_t label_of(std::size_t key, std::uint64_t id);

/// Records a hit on a route, and returns the value's id. If the value was never put under `key`,
/// this counts a failure instead.
std::optional<std::uint64_t> check_hit(Storm& storm, std::size_t route, const Cache& cache,
                                       std::size_t key, const Message& value);

/// Counts a failure if the cache is over its capacity. Others may be using the cache.
void check_capacity(const Storm& storm, const CacheStats& stats);

/// Counts a failure for each of the statistics that disagrees with `values`, which must be all the
/// values of a cache that nobody is changing. Returns whether all agree. If they do not, a change
/// to the cache may never return.
bool check_contents(const Storm& storm, const CacheStats& stats, std::span<const Message> values);

/// Clears a cache that nobody else is using, and checks that it then counts and holds nothing.
void clear_and_check(const Storm& storm, const Cache& cache);

}  // namespace tensorlease::cli
