// SPDX-License-Identifier: Apache-2.0
// Finds the user's domains and gets their statistics, without joining them.
#pragma once

#include <algorithm>
#include <istream>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "commands.hpp"
#include "tensorlease/ipc/loader_stats.hpp"
#include "tensorlease/stats.hpp"

namespace tensorlease::cli {

/// Which side limits a stream: a word for programs, and an explanation for people.
struct Bottleneck {
  std::string_view key;
  std::string_view text;
};

/// How fast a queue or a topic moved while it was sampled. The rates are messages per second.
struct Throughput {
  double sent = 0;
  double received = 0;  ///< For a topic, this is the rate of its slowest subscriber.
  Bottleneck bottleneck;
};

/// What a cache did while it was sampled. The rates are counts per second.
struct CacheActivity {
  double hits = 0;
  double misses = 0;
  double evictions = 0;
  double rejections = 0;
};

/// Returns the part of the lookups that hit, or nothing if there was no lookup.
template <typename Counts>
std::optional<double> hit_rate_of(const Counts& counts) {
  if (counts.hits + counts.misses == 0) return std::nullopt;
  return static_cast<double>(counts.hits) / static_cast<double>(counts.hits + counts.misses);
}

/// What a data loader did while it was sampled.
struct LoaderActivity {
  detail::LoaderStats spent;  ///< The counts and the summed times are those of the interval.
  double seconds = 0;         ///< This is the length of the interval.
  detail::LoaderBottleneck bottleneck = detail::LoaderBottleneck::none;

  /// Returns one of the counts of `spent` for each second of the interval.
  [[nodiscard]] double rate(std::uint64_t count) const noexcept {
    return count == 0 ? 0 : static_cast<double>(count) / seconds;
  }
  /// Returns the part of the interval, from 0 to 1, that one of the times of `spent` fills.
  [[nodiscard]] double share(std::uint64_t time) const noexcept {
    return std::min(rate(time) / 1e9, 1.0);
  }
  /// Returns the same for a time that is summed over the workers.
  [[nodiscard]] double share_of_workers(std::uint64_t time) const noexcept {
    return share(time / std::max(spent.workers, 1U));
  }
};

/// What `ls` and `top` show of one domain.
struct DomainReport {
  std::string name;
  std::string_view state;  ///< The state is "live", "absent", "not answering" or "refused".
  std::string problem;     ///< This says why, if the domain is not live.
  std::optional<Stats> stats;
  // If rates were measured, these lists have an item for each queue, topic and cache of `stats`.
  std::vector<Throughput> queue_throughputs = {};
  std::vector<Throughput> topic_throughputs = {};
  std::vector<CacheActivity> cache_activities = {};
  std::vector<detail::LoaderStats> loaders = {};
  /// If rates were measured, this list has an item for each of `loaders`.
  std::vector<LoaderActivity> loader_activities = {};
};

/// Returns the sorted names of the domains that listen in `sockets`, a table like /proc/net/unix.
std::vector<std::string> find_domains(std::istream& sockets, std::string_view prefix);

/// Measures one queue or topic from its `samples`, which are spread over `seconds`.
Throughput measure_throughput(std::span<const QueueStats> samples, double seconds);
Throughput measure_throughput(std::span<const TopicStats> samples, double seconds);

/// Measures one cache from its totals at two moments that are `seconds` apart.
CacheActivity measure_activity(const CacheStats& first, const CacheStats& last, double seconds);
/// Measures one loader from its totals at two moments that are `seconds` apart.
LoaderActivity measure_activity(const detail::LoaderStats& first, const detail::LoaderStats& last,
                                double seconds);

/// Returns whether a queue carries the indices or the batches of a data loader.
bool is_queue_of_loader(const QueueStats& queue);

/// Queries all the domains in parallel. With `with_rates`, it samples each domain several times
/// over the interval.
std::vector<DomainReport> query_domains(const InspectOptions& options, bool with_rates);

}  // namespace tensorlease::cli
