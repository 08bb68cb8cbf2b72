// SPDX-License-Identifier: Apache-2.0
// Deadlines, the sleeps that every wait is made of, and the lock and the event that are built on
// them. A language binding takes part in every wait through the exported classes, which are not a
// stable API.
#pragma once

#include <boost/core/noncopyable.hpp>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "tensorlease/export.hpp"
#include "tensorlease/options.hpp"

namespace tensorlease::detail {

using Clock = std::chrono::steady_clock;

/// A timeout that starts to run when it is first queried, so that a call which never waits never
/// reads the clock.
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

/// Sets one deadline for all the steps of a call on this thread. A wait for another member, such as
/// the holder of the cold lock, throws `TimeoutError` at this deadline if it comes before the
/// domain's own timeout. If several are nested, the innermost applies.
class TENSORLEASE_API CallDeadline : boost::noncopyable {
 public:
  explicit CallDeadline(Timeout timeout) noexcept;
  ~CallDeadline();

  /// Returns the time that the thread's innermost deadline has left, or `Timeout::max()` if the
  /// thread has none.
  [[nodiscard]] static Timeout left() noexcept;
  [[nodiscard]] static bool passed() noexcept { return left() == Timeout{0}; }

 private:
  Deadline outer_;
};

/// Is notified of each wait on the thread that constructed it. If several observers are nested,
/// only the innermost is notified.
class TENSORLEASE_API WaitObserver : boost::noncopyable {
 public:
  /// A thread with an observer never sleeps longer than this at a time.
  static constexpr Timeout longest_sleep = std::chrono::milliseconds(50);

  /// Is called before the thread spins or sleeps. The thread may hold any of the library's locks.
  virtual void before_wait() noexcept = 0;
  /// Is called after the thread has slept. The thread holds no lock, so this method may call the
  /// library. If it throws, the waiting call ends, and has then sent, taken and changed nothing. If
  /// it forks, it must throw in the child.
  virtual void after_sleep(bool ended_by_signal) = 0;

 protected:
  WaitObserver() noexcept;
  ~WaitObserver();

 private:
  WaitObserver* outer_;
};

/// Even a call with no timeout waits this long for a lock's holder. That member may only be
/// preempted, which is no reason to report a queue as full.
inline constexpr Timeout shortest_lock_wait = std::chrono::milliseconds(250);

/// Limits the wait for another member, before that member is reported as stopped. It respects the
/// thread's `CallDeadline`. It leaves out the time for which this process did not run, since the
/// other member may have been suspended too. Sleep no longer than `WaitObserver::longest_sleep`
/// between two queries.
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

/// While an `Uninterruptible` exists, this thread's `WaitObserver` gets no `after_sleep`. It is for
/// code that waits with a lock held, or that must not throw.
class Uninterruptible : boost::noncopyable {
 public:
  Uninterruptible() noexcept { begin(); }
  ~Uninterruptible() { end(); }

  static void begin() noexcept;
  static void end() noexcept;
};

/// Tells this thread's `WaitObserver` that the thread is about to spin. The sleep functions do this
/// themselves.
void announce_wait() noexcept;

/// Sleeps for at most `longest`. Like every sleep in this file, it may return early, and throws
/// whatever the `WaitObserver` throws.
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

/// A running member leaves a queue's cell in well under this many pauses. Only after that many is
/// it worth a system call to ask whether the member is alive.
inline constexpr int busy_spins = 64;

inline void spin_pause() noexcept {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Prefetches a cache line that is about to be read and then written, so that the line moves
/// between cores once, not twice.
inline void prefetch_to_write(const void* address) noexcept {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

/// A lock between the threads of one process, for sections that are nearly always a few
/// instructions. Unlocking is a plain store, whereas a mutex would wait for all earlier stores to
/// reach the cache.
class SpinLock {
 public:
  void lock() noexcept {
    if (taken_.exchange(true, std::memory_order_acquire)) wait();  // This pairs with `unlock`.
  }
  void unlock() noexcept { taken_.store(false, std::memory_order_release); }

 private:
  void wait() noexcept;

  std::atomic<bool> taken_{false};
};

/// Wakes sleepers in any process, with no system call if nobody sleeps. It keeps a flag rather than
/// a count, so a sleeper's death costs one needless wake. A death can also lose a wake, so sleep in
/// short slices.
///
/// A sleeper calls `prepare`, checks its condition, then calls `sleep`. A waker changes the
/// condition, then calls `notify`. Both must access the condition with sequential consistency.
class EventCount {
 public:
  [[nodiscard]] std::uint32_t prepare() noexcept { return word_.fetch_or(sleepers) | sleepers; }
  void sleep(std::uint32_t prepared, Timeout longest);

  /// Wakes every sleeper if there are few, and only one sleeper if there are many.
  void notify() noexcept {
    if ((word_.load() & sleepers) != 0) wake_some();
  }
  void notify_all() noexcept;
  /// Wakes the next of many sleepers. A thread calls this after it has slept and found its
  /// condition true, since the condition may hold for the others too.
  void notify_next() noexcept {
    if ((word_.load() & many_sleepers) != 0) notify();
  }

 private:
  // Above the two flags, the word counts wakes, so that it differs from the value that a late
  // sleeper expects.
  static constexpr std::uint32_t sleepers = 1;
  static constexpr std::uint32_t many_sleepers = 2;
  static constexpr std::uint32_t one_wake = 4;

  void wake_some() noexcept;
  long wake(int count) noexcept;

  std::atomic<std::uint32_t> word_;
};

/// If this hook is set, it is called at each point where a death or a pause is hardest to survive.
/// Stress tests set it, before they start threads, to yield, stop or die at those points.
extern void (*critical_window_hook)();

inline void critical_window() noexcept {
  if (critical_window_hook != nullptr) [[unlikely]] {
    critical_window_hook();
  }
}

}  // namespace tensorlease::detail
