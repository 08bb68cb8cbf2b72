// SPDX-License-Identifier: Apache-2.0
// The process between a `Job` and its command, and the messages that the two exchange.
#pragma once

#include "run/job.hpp"

namespace tensorlease::cli {

/// A request to the subreaper is an int: one of these two, or a signal to pass on.
inline constexpr int start_request = 0;
inline constexpr int end_request = -1;

/// The subreaper sends this after each start of the command, and with the outcome after the last.
struct JobNews {
  pid_t pid = 0;
  std::optional<Outcome> outcome;
};

/// Does the subreaper's work and exits. Every signal must be blocked.
[[noreturn]] void run_subreaper(const JobOptions& options, detail::Fd socket);

}  // namespace tensorlease::cli
