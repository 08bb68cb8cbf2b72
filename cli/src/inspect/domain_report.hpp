// SPDX-License-Identifier: Apache-2.0
// Finds the user's domains and asks them how they are, without joining.
#pragma once

#include <cstdint>
#include <istream>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "commands.hpp"
#include "tensorlease/stats.hpp"

namespace tensorlease::cli {

/// A conclusion, as a word for programs and as words for people.
struct Bottleneck {
  std::string_view key;
  std::string_view text;
};

/// How a queue or a topic moved while it was watched. Rates are messages per second.
struct Throughput {
  double sent = 0;
  double received = 0;  ///< of a topic: by its slowest subscriber
  Bottleneck bottleneck;
};

/// What `ls` and `top` show of one domain.
struct DomainReport {
  std::string name;
  std::string_view state;  ///< "live", "absent", "not answering" or "refused"
  std::string problem;     ///< unless it is live
  std::optional<Stats> stats;
  // If it was watched, one for each of its queues and topics.
  std::vector<Throughput> queue_throughputs = {};
  std::vector<Throughput> topic_throughputs = {};
};

/// The sorted names of the domains that listen in `sockets`, a table like /proc/net/unix.
std::vector<std::string> find_domains(std::istream& sockets, std::string_view prefix);

/// `samples` are of one queue or topic, spread over `seconds`.
Throughput measure_throughput(std::span<const QueueStats> samples, double seconds);
Throughput measure_throughput(std::span<const TopicStats> samples, double seconds);

/// Asks all the domains at once. With `with_rates`, asks several times over the interval.
std::vector<DomainReport> query_domains(const InspectOptions& options, bool with_rates);

}  // namespace tensorlease::cli
