// SPDX-License-Identifier: Apache-2.0
// The results of `doctor`, and its checks of the machine's limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorlease/core/machine.hpp"

namespace tensorlease::cli {

/// The outcome of one check, which is a line of `doctor`'s output.
struct CheckResult {
  enum class Level : std::uint8_t { ok, warning, failure };

  std::string_view check;
  Level level = Level::ok;
  std::string found;
  std::string remedy;  ///< The remedy is empty if the level is `ok`.

  [[nodiscard]] std::string_view status() const {
    return level == Level::ok ? "ok" : level == Level::warning ? "warning" : "failure";
  }
};

/// Checks /dev/shm and the limits on memory, for a domain with these options.
std::vector<CheckResult> check_limits(const detail::MachineLimits& limits,
                                      const DomainOptions& options);

}  // namespace tensorlease::cli
