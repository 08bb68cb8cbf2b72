// SPDX-License-Identifier: Apache-2.0
// Deadlines, and the sleeps that every wait is made of.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "tensorlease/core/waiting.hpp"

namespace tensorlease::detail {

/// Even a call that may not wait outlasts a lock's holder for this long. That member may be only
/// preempted, which is no reason to report a queue as full.
inline constexpr Timeout shortest_lock_wait = std::chrono::milliseconds(250);

/// How long to wait for another member before blaming it. It keeps to the thread's `CallDeadline`,
/// and counts no time for which this process did not run: the other may have been suspended too.
/// Sleep no longer than `WaitObserver::longest_sleep` between two questions to it.
class PeerDeadline {
 public:
  explicit PeerDeadline(Timeout timeout) noexcept : timeout_(std::max(timeout, Timeout{0})) {}

  [[nodiscard]] Timeout waited() const noexcept { return std::min(waited_, timeout_); }
  [[nodiscard]] Timeout left() noexcept;
  [[nodiscard]] bool passed() noexcept { return left() == Timeout{0}; }

 private:
  Timeout timeout_;
  Timeout waited_{0};
  Clock::time_point last_asked_{};
  Timeout cpu_time_when_asked_{0};
};

/// While one exists, this thread's `WaitObserver` gets no `after_sleep`. It is for code that waits
/// with a lock held, or that must not throw.
class Uninterruptible {
 public:
  Uninterruptible() noexcept { begin(); }
  ~Uninterruptible() { end(); }
  Uninterruptible(const Uninterruptible&) = delete;
  Uninterruptible& operator=(const Uninterruptible&) = delete;

  static void begin() noexcept;
  static void end() noexcept;
};

/// Tells this thread's `WaitObserver` that it is about to spin. A sleep tells it by itself.
void announce_wait() noexcept;

// These, and `EventCount::sleep`, may return early. They throw what the `WaitObserver` does.
void sleep_for(Timeout longest);
/// Sleeps until a descriptor has one of `poll`'s events.
void sleep_on_descriptor(int fd, short events, Timeout longest);

/// Lets one thread of a process do something at most once per period.
class RateLimiter {
 public:
  explicit RateLimiter(Timeout period) noexcept : period_(period) {}
  [[nodiscard]] bool due() noexcept;

 private:
  Timeout period_;
  std::atomic<std::int64_t> next_{0};
};

/// A running member is in a cell for well under this many pauses, so only after them is it worth a
/// system call to ask whether it is alive.
inline constexpr int busy_spins = 64;

inline void spin_pause() noexcept {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Asks for a cache line that is about to be read and then changed, so that it moves once, not
/// twice.
inline void prefetch_to_write(const void* address) noexcept {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

/// A lock between the threads of one process, for sections that are nearly always a few
/// instructions. Unlocking is a plain store, where a mutex would wait for every store before it to
/// reach the cache.
class SpinLock {
 public:
  void lock() noexcept {
    if (taken_.exchange(true, std::memory_order_acquire)) wait();  // pairs with `unlock`
  }
  void unlock() noexcept { taken_.store(false, std::memory_order_release); }

 private:
  void wait() noexcept;

  std::atomic<bool> taken_{false};
};

/// Wakes sleepers in any process, with no system call if there are none. It keeps a flag rather
/// than a count, so a sleeper's death costs one needless wake. A death can also lose a wake: sleep
/// in short slices.
///
/// A sleeper calls `prepare`, checks its condition, then calls `sleep`. A waker changes the
/// condition, then calls `notify`. Both must use sequentially consistent accesses for it.
class EventCount {
 public:
  [[nodiscard]] std::uint32_t prepare() noexcept { return word_.fetch_or(sleepers) | sleepers; }
  void sleep(std::uint32_t prepared, Timeout longest);

  /// Wakes every sleeper if there are few, and one if there is a crowd.
  void notify() noexcept {
    if ((word_.load() & sleepers) != 0) wake_some();
  }
  void notify_all() noexcept;
  /// For one who slept and then got what it wanted: there may be more of that for the crowd.
  void pass_on() noexcept {
    if ((word_.load() & crowd) != 0) notify();
  }

 private:
  // Above the two flags, the word counts wakes, so that it differs from what late sleepers expect.
  static constexpr std::uint32_t sleepers = 1;
  static constexpr std::uint32_t crowd = 2;
  static constexpr std::uint32_t one_wake = 4;

  void wake_some() noexcept;
  long wake(int count) noexcept;

  std::atomic<std::uint32_t> word_;
};

/// Called, if set, at each point where a death or a pause is hardest to survive. Stress tests set
/// it, before they start threads, to yield, stop or die there.
extern void (*critical_window_hook)();

inline void critical_window() noexcept {
  if (critical_window_hook != nullptr) [[unlikely]] {
    critical_window_hook();
  }
}

}  // namespace tensorlease::detail
