// SPDX-License-Identifier: Apache-2.0
// How a language binding takes part in every wait of the library. No part of the stable API.
#pragma once

#include <algorithm>
#include <chrono>

#include "tensorlease/export.hpp"
#include "tensorlease/options.hpp"

namespace tensorlease::detail {

using Clock = std::chrono::steady_clock;

/// A timeout that starts to run when it is first asked about, so that a call which never waits
/// never reads the clock.
class Deadline {
 public:
  constexpr explicit Deadline(Timeout timeout) noexcept : timeout_(std::max(timeout, Timeout{0})) {}

  [[nodiscard]] Timeout timeout() const noexcept { return timeout_; }
  [[nodiscard]] Timeout left() noexcept {
    if (timeout_ == Timeout{0} || timeout_ == Timeout::max()) return timeout_;
    const Clock::time_point now = Clock::now();
    if (start_ == Clock::time_point{}) start_ = now;
    return std::max(timeout_ - (now - start_), Timeout{0});
  }
  [[nodiscard]] bool passed() noexcept { return left() == Timeout{0}; }

 private:
  Timeout timeout_;
  Clock::time_point start_{};
};

/// While it is this thread's innermost, a wait for a member that is in the way, as in the heap's
/// lock, throws `TimeoutError` at this deadline if that comes before the domain's own timeout.
class TENSORLEASE_API CallDeadline {
 public:
  explicit CallDeadline(Timeout timeout) noexcept;
  ~CallDeadline();
  CallDeadline(const CallDeadline&) = delete;
  CallDeadline& operator=(const CallDeadline&) = delete;

  /// What the innermost has left, or `Timeout::max()` if there is none.
  [[nodiscard]] static Timeout left() noexcept;
  [[nodiscard]] static bool passed() noexcept { return left() == Timeout{0}; }

 private:
  Deadline outer_;
};

/// While it is this thread's innermost, it hears of each wait on the thread.
class TENSORLEASE_API WaitObserver {
 public:
  /// No observed sleep is longer.
  static constexpr Timeout longest_sleep = std::chrono::milliseconds(50);

  WaitObserver(const WaitObserver&) = delete;
  WaitObserver& operator=(const WaitObserver&) = delete;

  /// The thread is about to spin or sleep. It may hold any of the library's locks.
  virtual void before_wait() noexcept = 0;
  /// The thread has slept, and holds no lock, so this may call the library. What it throws ends the
  /// call, which has then sent, taken and changed nothing. If it forks, it must throw in the child.
  virtual void after_sleep(bool ended_by_signal) = 0;

 protected:
  WaitObserver() noexcept;
  ~WaitObserver();

 private:
  WaitObserver* outer_;
};

}  // namespace tensorlease::detail
