// SPDX-License-Identifier: Apache-2.0
#include "stress/watch.hpp"

#include "tensorlease/core/membership.hpp"

namespace tensorlease::cli {

bool Watchdog::barks(std::uint64_t count, Timeout elapsed, Timeout patience) {
  if (std::exchange(count_, count) != count) {
    still_ = Timeout{0};
    return false;
  }
  const bool barked = still_ >= patience;
  still_ += elapsed;
  return !barked && still_ >= patience;
}

std::uint64_t Recoveries::poll(const detail::Region& region, Timeout patience) {
  for (Pending& one : pending_) {
    if (!one.departures && is_reaped(region, one.grave.member))
      one.departures = count_departures(region);
  }
  const std::uint64_t repaired = region.header->departures_repaired.load();
  const detail::Clock::time_point now = detail::Clock::now();
  std::uint64_t given_up = 0;
  std::erase_if(pending_, [&](const Pending& one) {
    const Timeout taken = now - one.grave.killed_at;
    if (!one.departures || repaired < *one.departures) {
      if (taken < patience) return false;
      ++given_up;
    }
    ++counts_[std::chrono::ceil<std::chrono::milliseconds>(taken).count()];
    ++total_;
    return true;
  });
  return given_up;
}

std::uint64_t Recoveries::median() const {
  std::uint64_t seen = 0;
  for (const auto& [milliseconds, count] : counts_) {
    seen += count;
    if (2 * seen >= total_) return milliseconds;
  }
  return 0;
}

std::uint64_t Recoveries::longest() const { return counts_.empty() ? 0 : counts_.rbegin()->first; }

}  // namespace tensorlease::cli
