// SPDX-License-Identifier: Apache-2.0
// These cases measure how fast a sleeping receiver wakes, and how much CPU an idle receiver uses.
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <memory>
#include <utility>

#include "host/cases.hpp"
#include "host/link.hpp"
#include "host/pair.hpp"
#include "host/stamp.hpp"
#include "support/shared.hpp"

namespace bench {
namespace {

constexpr const char* wake_case = "sleeping-wake";
constexpr std::size_t wake_rounds = 21;
constexpr std::int64_t wakes = 100;
constexpr std::int64_t pause_ns = 1'000'000;

constexpr const char* idle_case = "sleeping-idle";
constexpr std::size_t idle_rounds = 3;
constexpr auto idle_time = std::chrono::seconds(2);

using Flag = std::atomic<bool>;

std::int64_t times_slept() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

/// Returns the median time in microseconds from the start of a send to the end of its receive.
double time_wakes(Link& link, Flag& waiting) {
  const std::int64_t slept_before = times_slept();
  std::vector<double> delays(wakes);
  for (double& delay : delays) {
    waiting = true;
    const std::int64_t sent = link.receive();
    delay = static_cast<double>(now_ns() - sent) / 1e3;
  }
  // A receiver that spun would look fast. If it slept for most messages, the median is a real
  // wake-up.
  check(times_slept() - slept_before > wakes / 2,
        "the receiver stayed awake for most messages: it spins too long, or the machine is busy");
  return median(delays);
}

double cause_wakes(Link& link, Flag& waiting) {
  for (std::int64_t wake = 0; wake < wakes; ++wake) {
    // The sender spins, so that only the receiver's core goes idle.
    while (!waiting) {
    }
    waiting = false;
    for (const std::int64_t until = now_ns() + pause_ns; now_ns() < until;) {
    }
    link.send(now_ns());
  }
  return 0;
}

Rows measure_wake() {
  const Shared<Lines> lines;
  const Shared<Flag> waiting;
  const std::string domain = unique_name();
  const auto times = interleave_pair(wake_rounds, [&](End end) -> std::vector<Side> {
    const auto side = [&](std::shared_ptr<Link> link) -> Side {
      return [&waiting, link = std::move(link), end] {
        return end == End::near ? time_wakes(*link, *waiting) : cause_wakes(*link, *waiting);
      };
    };
    return {side(tensorlease_link(domain, end, 4 * kib, Waiting::sleep)),
            side(bare_link(*lines, end, Waiting::sleep))};
  });
  return {{.name = wake_case,
           .unit = "µs",
           .ours = times[0],
           .peer = times[1],
           .peer_name = "bare futex",
           .target = 1.3}};
}

/// Returns the CPU time of all this process's threads.
std::int64_t cpu_time_ns() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

double idle_percent(const tensorlease::Queue& queue) {
  const std::int64_t start = now_ns();
  const std::int64_t cpu_start = cpu_time_ns();
  check(!queue.receive(idle_time) && !queue.ended(), "an idle receive did not time out");
  return 100 * static_cast<double>(cpu_time_ns() - cpu_start) /
         static_cast<double>(now_ns() - start);
}

Rows measure_idle() {
  const Shared<double> percent;
  const Barrier barrier(2);
  const std::string name = unique_name();
  const auto open = [&] { return tensorlease::Domain::open(name).queue("idle", {.senders = 1}); };
  const auto silent_sender = [&] {
    const auto queue = open();
    queue.begin_sending();
    barrier.wait();
    barrier.wait();
  };
  const auto receiver = [&] {
    const auto queue = open();
    barrier.wait();
    std::vector<double> percents(idle_rounds);
    std::ranges::generate(percents, [&] { return idle_percent(queue); });
    *percent = median(percents);
    barrier.wait();
  };
  run_workers({{Cores::first, silent_sender}, {Cores::second, receiver}});
  return {{.name = idle_case,
           .unit = "%",
           .ours = *percent,
           .peer = 100,
           .peer_name = "one core",
           .target = 0.002}};
}

}  // namespace

Measurement sleeping_wake() { return {{wake_case}, measure_wake}; }
Measurement sleeping_idle() { return {{idle_case}, measure_idle}; }

}  // namespace bench
