// SPDX-License-Identifier: Apache-2.0
// This file declares the timing of a comparison, whose sides take turns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace bench {

/// Returns the time in nanoseconds, on a clock that all processes share.
std::int64_t now_ns() noexcept;

double median(std::vector<double> values);

/// Runs one round of one side of a comparison, and returns its figure.
using Side = std::function<double()>;

/// Runs every side once a round and returns each side's median. The side that goes first rotates.
/// A first round warms up and is not counted.
std::vector<double> interleave(std::size_t rounds, const std::vector<Side>& sides);

}  // namespace bench
