// SPDX-License-Identifier: Apache-2.0
// This file implements the clock, the median and the interleaved rounds.
#include "support/rounds.hpp"

#include <algorithm>
#include <chrono>

namespace bench {

std::int64_t now_ns() noexcept {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values.at((values.size() - 1) / 2) + values.at(values.size() / 2)) / 2;
}

std::vector<double> interleave(std::size_t rounds, const std::vector<Side>& sides) {
  std::vector<std::vector<double>> figures(sides.size());
  for (std::size_t round = 0; round <= rounds; ++round) {
    for (std::size_t turn = 0; turn < sides.size(); ++turn) {
      const std::size_t side = (round + turn) % sides.size();
      const double figure = sides[side]();
      if (round > 0) figures[side].push_back(figure);
    }
  }
  std::vector<double> medians(sides.size());
  std::ranges::transform(figures, medians.begin(), median);
  return medians;
}

}  // namespace bench
