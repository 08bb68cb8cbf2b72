// SPDX-License-Identifier: Apache-2.0
// The seeded random choices of a storm.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <random>

namespace tensorlease::cli {

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t next() { return engine_(); }
  std::uint64_t below(std::uint64_t bound) { return next() % bound; }
  bool one_in(std::uint64_t count) { return below(count) == 0; }
  /// Returns a number from `least` to `most`, with each doubling about as likely as any other.
  std::uint64_t spread(std::uint64_t least, std::uint64_t most) {
    const std::uint64_t start = least << below(std::bit_width(most / least));
    return start + below(std::min(start, most - start + 1));
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace tensorlease::cli
