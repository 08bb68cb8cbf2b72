// SPDX-License-Identifier: Apache-2.0
// Finds the user's domains and gets their statistics, without joining them.
#pragma once

#include <istream>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "commands.hpp"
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

/// What `ls` and `top` show of one domain.
struct DomainReport {
  std::string name;
  std::string_view state;  ///< The state is "live", "absent", "not answering" or "refused".
  std::string problem;     ///< This says why, if the domain is not live.
  std::optional<Stats> stats;
  // If rates were measured, these lists have an item for each queue and each topic of `stats`.
  std::vector<Throughput> queue_throughputs = {};
  std::vector<Throughput> topic_throughputs = {};
};

/// Returns the sorted names of the domains that listen in `sockets`, a table like /proc/net/unix.
std::vector<std::string> find_domains(std::istream& sockets, std::string_view prefix);

/// Measures one queue or topic from its `samples`, which are spread over `seconds`.
Throughput measure_throughput(std::span<const QueueStats> samples, double seconds);
Throughput measure_throughput(std::span<const TopicStats> samples, double seconds);

/// Queries all the domains in parallel. With `with_rates`, it samples each domain several times
/// over the interval.
std::vector<DomainReport> query_domains(const InspectOptions& options, bool with_rates);

}  // namespace tensorlease::cli
