// SPDX-License-Identifier: Apache-2.0
// The per-thread state of waits, and the system calls that sleep and wake.
#include "tensorlease/core/wait.hpp"

#include <linux/futex.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <ctime>
#include <thread>
#include <utility>

#include "tensorlease/core/cleanup.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::int64_t nanoseconds_per_second = 1'000'000'000;

struct ThreadWaits {
  Deadline call{Timeout::max()};
  WaitObserver* observer = nullptr;
  int uninterruptible = 0;
};

constinit thread_local ThreadWaits this_thread;

Timeout read_clock(clockid_t clock) noexcept {
  timespec time{};
  clock_gettime(clock, &time);
  return Timeout(time.tv_sec * nanoseconds_per_second + time.tv_nsec);
}

// Every sleep of a caller's thread goes through this function. `sleep(timespec)` makes the system
// call.
template <typename Sleep>
void observed_sleep(Timeout longest, Sleep sleep) {
  WaitObserver* observer = this_thread.observer;
  if (observer != nullptr) {
    longest = std::min(longest, WaitObserver::longest_sleep);
    observer->before_wait();
  }
  const timespec time{longest.count() / nanoseconds_per_second,
                      longest.count() % nanoseconds_per_second};
  const bool ended_by_signal = sleep(time) < 0 && errno == EINTR;
  if (observer == nullptr || this_thread.uninterruptible != 0) return;

  // Calls that the observer makes into the library must not inherit this call's deadline or
  // observer.
  const Finally restore([waits = std::exchange(this_thread, {})] { this_thread = waits; });
  observer->after_sleep(ended_by_signal);
}

}  // namespace

CallDeadline::CallDeadline(Timeout timeout) noexcept
    : outer_(std::exchange(this_thread.call, Deadline(timeout))) {}

CallDeadline::~CallDeadline() { this_thread.call = outer_; }

Timeout CallDeadline::left() noexcept { return this_thread.call.left(); }

WaitObserver::WaitObserver() noexcept : outer_(std::exchange(this_thread.observer, this)) {}

WaitObserver::~WaitObserver() { this_thread.observer = outer_; }

Timeout PeerDeadline::left() noexcept {
  constexpr Timeout suspension = 3 * WaitObserver::longest_sleep;
  // A suspension counts for a little, so that even a starved process reaches its deadline.
  constexpr Timeout suspension_credit = std::chrono::milliseconds(5);
  const Clock::time_point now = Clock::now();
  const Timeout cpu_time = read_clock(CLOCK_THREAD_CPUTIME_ID);
  const Timeout worked = cpu_time - std::exchange(cpu_time_when_asked_, cpu_time);
  if (const Clock::time_point last = std::exchange(last_asked_, now); last != Clock::time_point{}) {
    waited_ += now - last - worked < suspension ? now - last : worked + suspension_credit;
  }
  const Timeout for_call = std::max(CallDeadline::left(), shortest_lock_wait - waited_);
  return std::clamp(timeout_ - waited_, Timeout{0}, for_call);
}

void Uninterruptible::begin() noexcept { ++this_thread.uninterruptible; }

void Uninterruptible::end() noexcept { --this_thread.uninterruptible; }

void announce_wait() noexcept {
  if (this_thread.observer != nullptr) this_thread.observer->before_wait();
}

void sleep_for(Timeout longest) {
  observed_sleep(longest, [](const timespec& time) { return nanosleep(&time, nullptr); });
}

void sleep_on_descriptor(int fd, short events, Timeout longest) {
  pollfd watched{fd, events, 0};
  observed_sleep(longest, [&](const timespec& time) { return ppoll(&watched, 1, &time, nullptr); });
}

void (*critical_window_hook)() = nullptr;

bool RateLimiter::due() noexcept {
  const std::int64_t now = read_clock(CLOCK_MONOTONIC_COARSE).count();
  // Relaxed: the word guards no data.
  std::int64_t next = next_.load(std::memory_order_relaxed);
  return now >= next &&
         next_.compare_exchange_strong(next, now + period_.count(), std::memory_order_relaxed);
}

void SpinLock::wait() noexcept {
  constexpr int spins = 200;
  constexpr int longest_sleep_us = 1000;
  // Relaxed: the load only avoids writing to the cache line until the exchange may succeed.
  for (int attempt = 0;
       taken_.load(std::memory_order_relaxed) || taken_.exchange(true, std::memory_order_acquire);
       attempt = std::min(attempt + 1, spins + longest_sleep_us)) {
    if (attempt < spins) {
      spin_pause();
    } else {
      // The lock's holder is preempted, or is forking. Sleeping lets the holder run whatever its
      // priority.
      std::this_thread::sleep_for(std::chrono::microseconds(attempt - spins + 1));
    }
  }
}

void EventCount::sleep(std::uint32_t prepared, Timeout longest) {
  observed_sleep(longest, [&](const timespec& time) {
    return syscall(SYS_futex, &word_, FUTEX_WAIT, prepared, &time, nullptr, 0);
  });
}

void EventCount::wake_some() noexcept {
  if ((word_.load() & many_sleepers) != 0) {
    word_.fetch_add(one_wake);
    if (wake(1) == 1) return;
  }
  notify_all();
}

void EventCount::notify_all() noexcept {
  constexpr long few_sleepers = 4;
  // The thread that clears the flags wakes every sleeper that has called `prepare`.
  std::uint32_t seen = word_.load();
  do {
    if ((seen & sleepers) == 0) return;
  } while (!word_.compare_exchange_weak(seen, (seen & ~(sleepers | many_sleepers)) + one_wake));
  if (wake(INT_MAX) > few_sleepers) word_.fetch_or(many_sleepers);
}

long EventCount::wake(int count) noexcept {
  critical_window();
  return syscall(SYS_futex, &word_, FUTEX_WAKE, count, nullptr, nullptr, 0);
}

}  // namespace tensorlease::detail
