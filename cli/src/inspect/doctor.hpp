// SPDX-License-Identifier: Apache-2.0
// The results of `doctor`, and its checks.
#pragma once

#include <cstdint>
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

// The checks below, in self_tests.cpp, really use a feature. Reading limits is not enough, because
// a sandbox may refuse a system call, or accept it and do something else.

/// Tests locks, giving memory back, a domain and a fork. Call this function before the GPU is used.
std::vector<CheckResult> test_host(const DomainOptions& options);

/// Tests each GPU. A machine without a GPU passes.
std::vector<CheckResult> test_gpus();

}  // namespace tensorlease::cli
