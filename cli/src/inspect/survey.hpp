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
struct Verdict {
  std::string_view key;
  std::string_view text;
};

/// How a queue or a topic moved while it was watched. Rates are messages per second.
struct Flow {
  double sent = 0;
  double received = 0;  ///< of a topic: by its slowest subscriber
  Verdict bottleneck;
};

struct Sighting {
  std::string name;
  std::string_view state;  ///< "live", "absent", "not answering" or "refused"
  std::string problem;     ///< unless it is live
  std::optional<Stats> stats;
  // If it was watched, one for each of its queues and topics.
  std::vector<Flow> queue_flows = {};
  std::vector<Flow> topic_flows = {};
};

/// The sorted names of the domains that listen in `sockets`, a table like /proc/net/unix.
std::vector<std::string> find_domains(std::istream& sockets, std::string_view prefix);

/// `samples` are of one queue or topic, spread over `seconds`.
Flow measure_flow(std::span<const QueueStats> samples, double seconds);
Flow measure_flow(std::span<const TopicStats> samples, double seconds);

/// Asks all the domains at once. With `watch`, asks several times over the interval.
std::vector<Sighting> survey(const LookOptions& options, bool watch);

}  // namespace tensorlease::cli
