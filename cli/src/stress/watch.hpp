// SPDX-License-Identifier: Apache-2.0
// The deadlines on progress, and the time that recovery takes.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "stress/storm.hpp"

namespace tensorlease::detail {
class Region;
}

namespace tensorlease::cli {

/// Watches one count that should keep rising.
class Watchdog {
 public:
  /// True, once, when `count` has stood still over calls whose `elapsed` add up to `patience`.
  [[nodiscard]] bool barks(std::uint64_t count, Timeout elapsed, Timeout patience);

 private:
  std::uint64_t count_ = 0;
  Timeout still_{0};
};

/// Times each kill until the member is reaped, which drops its holds, and a repair of the
/// named objects has followed, which drops those of a message that it was in the middle of. It only
/// looks.
class Recoveries {
 public:
  void add(const Grave& grave) { pending_.push_back({grave, std::nullopt}); }
  /// Returns how many it has given up on, since `patience` has passed.
  [[nodiscard]] std::uint64_t poll(const detail::Region& region, Timeout patience);

  [[nodiscard]] bool is_waiting() const { return !pending_.empty(); }
  /// In whole milliseconds, rounded up; 0 without any.
  [[nodiscard]] std::uint64_t median() const;
  [[nodiscard]] std::uint64_t longest() const;

 private:
  struct Pending {
    Grave grave;
    std::optional<std::uint64_t> departures;  // how many there were once it was among them
  };

  std::vector<Pending> pending_;
  std::map<std::uint64_t, std::uint64_t> counts_;  // by milliseconds
  std::uint64_t total_ = 0;
};

}  // namespace tensorlease::cli
