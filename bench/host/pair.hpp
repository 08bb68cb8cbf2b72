// SPDX-License-Identifier: Apache-2.0
// This file declares the runner for comparisons that need two processes.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "host/link.hpp"
#include "support/rounds.hpp"

namespace bench {

/// Runs `interleave` in two workers, one on each core, which stay in step. `sides` builds one end's
/// half of every side of the comparison. Returns the near end's medians.
std::vector<double> interleave_pair(std::size_t rounds,
                                    const std::function<std::vector<Side>(End)>& sides);

}  // namespace bench
