// SPDX-License-Identifier: Apache-2.0
// This file implements `interleave_pair`.
#include "host/pair.hpp"

#include <algorithm>
#include <array>

#include "support/process.hpp"
#include "support/shared.hpp"

namespace bench {

std::vector<double> interleave_pair(std::size_t rounds,
                                    const std::function<std::vector<Side>(End)>& sides) {
  struct Medians {
    std::array<double, 8> values;
    std::size_t count;
  };
  const Shared<Medians> medians;
  const Barrier barrier(2);
  const auto run = [&](End end) {
    const std::vector<Side> own = sides(end);
    std::vector<Side> in_step(own.size());
    std::ranges::transform(own, in_step.begin(), [&](const Side& side) -> Side {
      return [&] {
        barrier.wait();
        return side();
      };
    });
    for (const double value : interleave(rounds, in_step)) {
      if (end == End::near) medians->values.at(medians->count++) = value;
    }
    barrier.wait();
  };
  run_workers({{Cores::first, [&] { run(End::near); }}, {Cores::second, [&] { run(End::far); }}});
  return {medians->values.begin(), medians->values.begin() + medians->count};
}

}  // namespace bench
