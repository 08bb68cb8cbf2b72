// SPDX-License-Identifier: Apache-2.0
// The supervisor's checks that work makes progress and that the domain recovers from each kill.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "stress/storm.hpp"

namespace tensorlease::cli {

/// Watches one count that should keep rising.
class Watchdog {
 public:
  /// Returns true, once, when `count` has stood still over calls whose `elapsed` times add up to
  /// `timeout`.
  [[nodiscard]] bool has_stalled(std::uint64_t count, Timeout elapsed, Timeout timeout);

 private:
  std::uint64_t count_ = 0;
  Timeout stalled_for_{0};
};

/// Times each recovery from a kill. A recovery ends when the member has been reaped, which drops
/// its holds, and the named objects have then been repaired, which drops the holds of a message
/// that the member was sending or receiving. This class only observes.
class RecoveryTimer {
 public:
  void add(const KillRecord& record) { pending_.push_back({record, std::nullopt}); }
  /// Records the recoveries that have ended. Returns how many others have now exceeded `timeout`.
  [[nodiscard]] std::uint64_t poll(const detail::Region& region, Timeout timeout);

  [[nodiscard]] bool is_waiting() const { return !pending_.empty(); }
  // These two functions return whole milliseconds, rounded up, or 0 if there was no recovery.
  [[nodiscard]] std::uint64_t median() const;
  [[nodiscard]] std::uint64_t longest() const;

 private:
  struct Pending {
    KillRecord record;
    std::optional<std::uint64_t> departures;  // The count when the member was seen reaped.
  };

  std::vector<Pending> pending_;
  std::map<std::uint64_t, std::uint64_t> counts_;  // Recoveries, by their milliseconds.
  std::uint64_t total_ = 0;
};

}  // namespace tensorlease::cli
