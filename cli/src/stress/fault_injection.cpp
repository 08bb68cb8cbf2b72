// SPDX-License-Identifier: Apache-2.0
// The hook that a worker runs in every critical window.
#include "stress/fault_injection.hpp"

#include <sched.h>

#include <csignal>
#include <ctime>
#include <random>
#include <thread>

namespace tensorlease::cli {

namespace {

// Each of these faults happens in one window out of this many.
constexpr unsigned yield_odds = 64;
constexpr unsigned sleep_odds = 2048;
constexpr unsigned stop_odds = 30000;
constexpr unsigned busy_window_death_odds = 200;

// This state is global because the hook takes no argument.
SharedState* shared = nullptr;
WorkerState* own_worker = nullptr;
FaultPlan own_plan;
std::atomic<std::int64_t> windows_passed;
std::atomic<std::uint64_t> threads_seeded;

bool one_in(unsigned count) {
  thread_local std::minstd_rand engine(own_plan.seed + 0x9e3779b9 * threads_seeded++);
  return engine() % count == 0;
}

CriticalWindow& window_at(const void* address) {
  for (auto index = reinterpret_cast<std::uintptr_t>(address);; ++index) {
    CriticalWindow& window = shared->windows.at(index % shared->windows.size());
    const void* seen = window.address;
    if (seen == nullptr && window.address.compare_exchange_strong(seen, address)) return window;
    if (seen == address) return window;
  }
}

// The windows of a hand-off are passed thousands of times as often as those of growing or trimming.
// So a window that has had its share of the kills is usually spared.
void maybe_die_at(CriticalWindow& window) {
  const bool had_share = window.kills * shared->windows_with_kills >= shared->kills_in_windows;
  if (had_share && !one_in(busy_window_death_odds)) return;
  if (window.kills++ == 0) ++shared->windows_with_kills;
  own_worker->killed_at = Clock::now();
  own_worker->kill_method = KillMethod::in_window;
  raise(SIGKILL);
}

// The timer's interrupt ends the process at whatever instruction it has reached.
void arm_kill_timer() {
  const Timeout delay(1000 + own_plan.seed % 200'000);
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  timer_t timer{};
  const itimerspec once{{}, {0, delay.count()}};
  const bool made = timer_create(CLOCK_MONOTONIC, &event, &timer) == 0;
  own_worker->killed_at = Clock::now() + (made ? delay : Timeout{0});
  own_worker->kill_method = KillMethod::by_timer;
  if (!made || timer_settime(timer, 0, &once, nullptr) != 0) raise(SIGKILL);
}

void in_window() {
  if (shared->phase == Phase::running) {
    // The increment is relaxed: it must not order the worker's threads, or it would hide their
    // races.
    const std::int64_t passed = windows_passed.fetch_add(1, std::memory_order_relaxed);
    if (own_plan.kill_method == KillMethod::by_timer && passed == own_plan.windows)
      arm_kill_timer();
    if (own_plan.kill_method == KillMethod::in_window && passed >= own_plan.windows) {
      maybe_die_at(window_at(__builtin_return_address(0)));
    }
    if (one_in(stop_odds)) {
      ++shared->stops_in_windows;
      raise(SIGSTOP);
    }
    if (one_in(yield_odds)) sched_yield();
    if (one_in(sleep_odds)) std::this_thread::sleep_for(microseconds(20));
  }
  // This comes last, because a receive's first window comes before it claims a message.
  if (own_thread != nullptr && own_thread->receiving != 0)
    own_thread->taking = own_thread->receiving.load();
}

}  // namespace

void inject_faults(Storm& storm, WorkerState& worker, const FaultPlan& plan) {
  shared = storm.shared.data();
  own_worker = &worker;
  own_plan = plan;
  detail::critical_window_hook = in_window;
}

}  // namespace tensorlease::cli
