// SPDX-License-Identifier: Apache-2.0
// Detects stalled counts, and times recoveries.
#include "stress/monitors.hpp"

#include "tensorlease/core/membership.hpp"

namespace tensorlease::cli {

bool Watchdog::has_stalled(std::uint64_t count, Timeout elapsed, Timeout timeout) {
  const Timeout before = stalled_for_;
  stalled_for_ = std::exchange(count_, count) == count ? before + elapsed : Timeout{0};
  return before < timeout && stalled_for_ >= timeout;
}

std::uint64_t RecoveryTimer::poll(const detail::Region& region, Timeout timeout) {
  for (Pending& pending : pending_) {
    if (!pending.departures && is_reaped(region, pending.record.member))
      pending.departures = count_departures(region);
  }
  const std::uint64_t repaired = region.header->departures_repaired.load();
  const Clock::time_point now = Clock::now();
  std::uint64_t given_up = 0;
  std::erase_if(pending_, [&](const Pending& pending) {
    const Timeout taken = now - pending.record.killed_at;
    if (!pending.departures || repaired < *pending.departures) {
      if (taken < timeout) return false;
      ++given_up;
    }
    ++counts_[std::chrono::ceil<milliseconds>(taken).count()];
    ++total_;
    return true;
  });
  return given_up;
}

std::uint64_t RecoveryTimer::median() const {
  std::uint64_t seen = 0;
  for (const auto& [time, count] : counts_) {
    seen += count;
    if (2 * seen >= total_) return time;
  }
  return 0;
}

std::uint64_t RecoveryTimer::longest() const {
  return counts_.empty() ? 0 : counts_.rbegin()->first;
}

}  // namespace tensorlease::cli
