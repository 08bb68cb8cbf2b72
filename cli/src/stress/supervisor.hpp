// SPDX-License-Identifier: Apache-2.0
// The supervisor, which runs a storm and audits the domain afterwards, and its report.
#pragma once

#include <atomic>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "commands.hpp"

namespace tensorlease::cli {

/// Named numbers, in the order in which they are printed.
using Figures = std::vector<std::pair<std::string_view, std::uint64_t>>;

struct StressReport {
  Figures figures;
  Figures early;  ///< The resources in use after a quarter of a storm. A job has none.
  Figures end;    ///< The resources in use at its end.
  std::vector<std::string> failures;
  bool interrupted = false;
};

/// Runs a storm, with progress on standard error, and audits it. `options` must have a seed, a
/// capacity and a limit. Setting `interrupted` ends the storm early. The process must have no other
/// thread.
StressReport supervise(const StressOptions& options, const std::atomic<bool>& interrupted);

}  // namespace tensorlease::cli
