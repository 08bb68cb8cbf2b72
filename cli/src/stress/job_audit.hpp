// SPDX-License-Identifier: Apache-2.0
// Reads from a domain's statistics whether a user's command makes progress, and what it leaks.
#pragma once

#include <cstdint>
#include <string>

#include "stress/job_members.hpp"

namespace tensorlease::cli {

/// Returns a number that changes whenever a channel or a ticket is used.
std::uint64_t count_traffic(const Stats& stats);

/// Returns text that says how many messages wait in each queue.
std::string describe_queues(const Stats& stats);

/// What is still held after the command has ended.
struct Leftovers {
  /// This counts unread messages, unredeemed tickets, and processes that the command left behind.
  std::uint64_t leaked_bytes = 0;
  /// This counts catalog entries, caches and `latest` topics, whose job is to keep their values.
  std::uint64_t kept_bytes = 0;
  std::string holders;  ///< This names the holders of the leak, and is empty without a leak.
};

Leftovers find_leftovers(Stats stats, const JobMembers& members);

}  // namespace tensorlease::cli
