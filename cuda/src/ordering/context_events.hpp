// SPDX-License-Identifier: Apache-2.0
// Tells when all the work that was queued on a device at some moment has finished.
//
// Requests are served in numbered rounds. One event on a whole context serves every request that
// was made since the previous round, so a request makes no driver call.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>

#include "ordering/stream_event.hpp"

namespace tensorlease::detail {

/// This class is thread-safe, except that only one thread may call `advance`.
class ContextEvents {
 public:
  /// Returns the number of a round that will cover all the work that is now queued on the device.
  std::uint64_t request_round(const Gpu& gpu) noexcept {
    const std::lock_guard lock(mutex_);
    wanted_[gpu.ordinal] = true;
    return next_round_;
  }
  [[nodiscard]] bool has_passed(std::uint64_t round) const noexcept {
    return round <= last_passed_.load();
  }

  /// Polls the pending rounds, and records the next round if it has been requested.
  void advance() {
    while (!rounds_.empty() &&
           std::ranges::all_of(rounds_.front().events, &StreamEvent::has_passed)) {
      last_passed_.store(rounds_.front().number);
      rounds_.pop_front();
    }
    std::unique_lock lock(mutex_);
    if (rounds_.size() == max_pending_rounds || std::ranges::count(wanted_, true) == 0) return;
    const std::vector<bool> wanted = std::exchange(wanted_, std::vector<bool>(gpus().size()));
    Round round{next_round_++, {}};
    lock.unlock();
    try {
      for (const Gpu& gpu : gpus()) {
        if (!wanted[gpu.ordinal]) continue;
        const ContextGuard guard(gpu);
        round.events.push_back(StreamEvent::on_context(gpu));
      }
      rounds_.push_back(std::move(round));
    } catch (const std::exception&) {
      // Request the same devices again. When the next round passes, this round has passed too.
      for (const Gpu& gpu : gpus()) {
        if (wanted[gpu.ordinal]) request_round(gpu);
      }
    }
  }

 private:
  static constexpr std::size_t max_pending_rounds = 16;

  struct Round {
    std::uint64_t number;
    std::vector<StreamEvent> events;
  };

  std::mutex mutex_;  // It guards the next two fields.
  std::vector<bool> wanted_ = std::vector<bool>(gpus().size());
  std::uint64_t next_round_ = 1;
  std::deque<Round> rounds_;
  std::atomic<std::uint64_t> last_passed_{0};
};

}  // namespace tensorlease::detail
