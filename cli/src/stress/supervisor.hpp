// SPDX-License-Identifier: Apache-2.0
// The supervisor, which runs a storm and audits the domain afterwards.
#pragma once

#include <atomic>

#include "commands.hpp"
#include "stress/report.hpp"

namespace tensorlease::cli {

/// Runs a storm, with progress on standard error, and audits it. `options` must have a seed, a
/// capacity and a limit. Setting `interrupted` ends the storm early. The process must have no other
/// thread.
StressReport supervise(const StressOptions& options, const std::atomic<bool>& interrupted);

}  // namespace tensorlease::cli
