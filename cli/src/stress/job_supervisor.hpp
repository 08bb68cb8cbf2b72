// SPDX-License-Identifier: Apache-2.0
// The supervisor of `stress -- COMMAND`, which kills and stops the members of a user's command.
#pragma once

#include "stress/supervisor.hpp"

namespace tensorlease::cli {

/// Runs `command` in a new domain, and returns the verdicts. `options` must have a seed. The
/// process must have no other thread.
StressReport supervise_job(const StressOptions& options, const UserCommand& command,
                           bool output_to_stderr);

}  // namespace tensorlease::cli
