// SPDX-License-Identifier: Apache-2.0
// Where the time of a Python data loader has gone, and which part of the work limits the loader.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorlease/export.hpp"

namespace tensorlease::detail {

class Region;

/// A loader's totals. The times are in nanoseconds, and include the work that is in progress.
struct LoaderStats {
  std::string id;  ///< No other loader has the same id.
  std::string dataset;
  std::int32_t pid = 0;
  std::uint32_t workers = 0;
  std::uint64_t batches = 0;
  std::uint64_t dataset_time = 0;    ///< This is summed over the workers.
  std::uint64_t collation_time = 0;  ///< This is summed over the workers, and includes sending.
  std::uint64_t wait_time = 0;       ///< The trainer was waiting for a batch.
  std::uint64_t trainer_time = 0;    ///< The trainer was between two batches of an epoch.
  std::uint64_t start_time = 0;      ///< This is the part of the wait in which workers started.
  std::uint64_t bytes_copied = 0;
  std::uint64_t slowest_time = 0;  ///< This is 0 if no sample has been timed.
  std::uint64_t slowest_index = 0;
  std::string slowest_key;  ///< Unless it is empty, this text stands in place of the index.
};

/// With `other`, the trainer waits for something that is not timed, such as the sampler.
enum class LoaderBottleneck : std::uint8_t { none, dataset, collation, trainer, other };

/// Returns the word for a bottleneck in JSON and in Python.
constexpr const char* enum_name(LoaderBottleneck bottleneck) noexcept {
  if (bottleneck == LoaderBottleneck::dataset) return "dataset";
  if (bottleneck == LoaderBottleneck::collation) return "collation";
  if (bottleneck == LoaderBottleneck::other) return "other";
  return bottleneck == LoaderBottleneck::trainer ? "trainer" : "idle";
}

/// Returns what limited a loader during the times in `spent`.
TENSORLEASE_API LoaderBottleneck find_bottleneck(const LoaderStats& spent) noexcept;

/// Returns `later`, with the counts and the summed times of `earlier` taken off.
LoaderStats since(const LoaderStats& earlier, LoaderStats later) noexcept;

/// Returns the totals of the loaders that live members have published. This takes no lock.
std::vector<LoaderStats> collect_loader_stats(const Region& region);

}  // namespace tensorlease::detail
