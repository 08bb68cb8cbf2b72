// SPDX-License-Identifier: Apache-2.0
// The result of a storm, which the command prints as text or as JSON.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tensorlease::cli {

/// Named numbers, in the order in which they are printed.
using Figures = std::vector<std::pair<std::string_view, std::uint64_t>>;

struct StressReport {
  Figures figures;
  Figures early;  ///< The resources in use after a quarter of the storm.
  Figures end;    ///< The resources in use at its end.
  std::vector<std::string> failures;
  bool interrupted = false;
};

}  // namespace tensorlease::cli
