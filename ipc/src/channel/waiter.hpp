// SPDX-License-Identifier: Apache-2.0
// How the calls on channels wait, and how they keep their timeouts.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "tensorlease/core/member.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/core/wait.hpp"

namespace tensorlease::detail {

/// Runs `operation(context)` so that it keeps `timeout` even if it needs the cold lock and a
/// stopped member has that lock. The result is then false or empty. During the operation,
/// `CallDeadline` has the time left.
template <typename Operation>
auto run_with_timeout(const Member& member, Timeout timeout, Operation operation) {
  const Context context = member.context();
  const CallDeadline deadline(timeout);
  try {
    return operation(context);
  } catch (const TimeoutError&) {
    if (std::max(timeout, shortest_lock_wait) >= context.lock_timeout) throw;
    return decltype(operation(context)){};
  }
}

/// Bounds the reads of a log that start again because a newer message, or another thread, came
/// first. Nothing else bounds those reads, since senders never wait for a read.
class RetryDeadline {
 public:
  explicit RetryDeadline(const Context& context) noexcept
      : deadline_(std::max(context.lock_timeout, shortest_lock_wait)) {}

  /// Throws `TimeoutError` once the retries have gone on for the context's `lock_timeout`.
  void check() {
    if (!deadline_.passed()) return;
    throw TimeoutError(cat("for ", format_duration(deadline_.waited().count()),
                           ", each message was replaced or taken before it could be read"));
  }

 private:
  PeerDeadline deadline_;
};

/// Waits for a condition. It spins first if its last waits were short, and otherwise sleeps at
/// once. This class is thread-safe.
class Waiter {
 public:
  /// Calls `attempt` until it returns true or `timeout` has passed. Sets `slept` if the thread
  /// sleeps. `event` is an `EventCount` or a `ChannelEvent`.
  template <typename Event, typename Attempt>
  bool wait(Event& event, Timeout timeout, bool& slept, Attempt attempt) {
    if (attempt()) return true;
    if (timeout <= Timeout{0}) return false;

    announce_wait();
    // Relaxed: how long to spin is only a guess.
    const Timeout spin_time = spin_time_.load(std::memory_order_relaxed);
    const Clock::time_point start = Clock::now();
    Timeout waited{0};
    for (; waited < std::min(spin_time, timeout); waited = Clock::now() - start) {
      // The member that is awaited may need this core.
      if (waited >= spin_before_yielding) sched_yield();
      for (int spin = 0; spin < 8; ++spin) {
        spin_pause();
        if (attempt()) return true;
      }
    }

    bool done = false;
    while (!done && waited < timeout) {
      const std::uint32_t prepared = event.prepare();
      if (attempt()) return true;
      event.sleep(prepared, std::min(timeout - waited, longest_sleep));
      slept = true;
      done = attempt();
      waited = Clock::now() - start;
    }
    spin_time_.store(waited < longest_spin ? longest_spin : spin_time / 2,
                     std::memory_order_relaxed);
    return done;
  }

  /// This overload is for an event that always wakes all of its sleepers.
  template <typename Event, typename Attempt>
  bool wait(Event& event, Timeout timeout, Attempt attempt) {
    bool slept = false;
    return wait(event, timeout, slept, attempt);
  }

 private:
  // Spinning pays when the wait is shorter than the wakes that it saves. A request and its answer
  // take two, of up to 40 µs each on a virtual machine.
  static constexpr Timeout longest_spin = std::chrono::microseconds(100);
  static constexpr Timeout spin_before_yielding = std::chrono::microseconds(2);
  // A sleeper checks again this often, in case the member that should have woken it died.
  static constexpr Timeout longest_sleep = std::chrono::milliseconds(100);

  std::atomic<Timeout> spin_time_{};
};

}  // namespace tensorlease::detail
