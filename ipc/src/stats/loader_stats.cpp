// SPDX-License-Identifier: Apache-2.0
// Judges a data loader from its times.
#include "tensorlease/ipc/loader_stats.hpp"

#include <algorithm>

namespace tensorlease::detail {

LoaderBottleneck find_bottleneck(const LoaderStats& spent) noexcept {
  const std::uint64_t work = spent.dataset_time + spent.collation_time;
  // The trainer also waits for workers to start, which is no fault of the dataset or of collation.
  const std::uint64_t whole_wait = spent.wait_time - std::min(spent.start_time, spent.wait_time);
  const std::uint64_t wait = std::min(whole_wait, work);
  const std::uint64_t trainer = spent.trainer_time;
  if (wait == 0 && trainer == 0) return LoaderBottleneck::none;

  // Without workers, the three parts take turns, so the longest is the bottleneck.
  bool is_trainer = trainer >= std::max(spent.dataset_time, spent.collation_time);
  if (spent.workers != 0) {
    if (spent.batches != 0 && whole_wait > trainer && whole_wait / 10 > work)
      return LoaderBottleneck::other;
    // Workers that keep up on average still stall the trainer if a few samples are very slow.
    const bool keep_up = work / spent.workers <= trainer;
    is_trainer = wait <= trainer / (keep_up ? 2 : 20);
  }
  if (is_trainer) return LoaderBottleneck::trainer;
  return spent.dataset_time >= spent.collation_time ? LoaderBottleneck::dataset
                                                    : LoaderBottleneck::collation;
}

LoaderStats since(const LoaderStats& earlier, LoaderStats later) noexcept {
  for (const auto count :
       {&LoaderStats::batches, &LoaderStats::dataset_time, &LoaderStats::collation_time,
        &LoaderStats::wait_time, &LoaderStats::trainer_time, &LoaderStats::start_time,
        &LoaderStats::bytes_copied}) {
    // A time goes back if a worker has died with work in progress.
    later.*count -= std::min(earlier.*count, later.*count);
  }
  return later;
}

}  // namespace tensorlease::detail
