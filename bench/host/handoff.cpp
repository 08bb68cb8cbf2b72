// SPDX-License-Identifier: Apache-2.0
// These cases time the hand-off of one tensor between two processes that poll.
#include <memory>
#include <utility>

#include "host/cases.hpp"
#include "host/iceoryx.hpp"
#include "host/link.hpp"
#include "host/pair.hpp"
#include "host/stamp.hpp"
#include "support/shared.hpp"

namespace bench {
namespace {

constexpr const char* small_case = "handoff-4kib";
constexpr const char* bare_case = "handoff-vs-bare";
constexpr const char* large_case = "handoff-1gib";
constexpr std::size_t rounds = 51;
constexpr std::int64_t warm_up_ns = 3'000'000;
constexpr std::int64_t timed_ns = 30'000'000;
constexpr std::int64_t trips_between_clock_reads = 100;
constexpr std::int64_t stop_stamp = 0;

void round_trip(Link& link, std::int64_t stamp) {
  link.send(stamp);
  check(link.receive() == stamp, "a hand-off delivered the wrong stamp");
}

/// Returns the one-way latency in microseconds, which is half of a round trip. The loop runs for a
/// fixed time, not a number of trips, because on a busy machine each trip can wait for the
/// scheduler.
double bounce(Link& link, std::int64_t duration_ns) {
  const std::int64_t start = now_ns();
  std::int64_t trips = 0;
  std::int64_t elapsed = 0;
  for (; elapsed < duration_ns; elapsed = now_ns() - start) {
    for (std::int64_t trip = 0; trip < trips_between_clock_reads; ++trip) round_trip(link, ++trips);
  }
  return static_cast<double>(elapsed) / 1e3 / static_cast<double>(2 * trips);
}

double lead(Link& link) {
  bounce(link, warm_up_ns);
  const double time = bounce(link, timed_ns);
  round_trip(link, stop_stamp);
  return time;
}

double echo(Link& link) {
  for (;;) {
    const std::int64_t stamp = link.receive();
    link.send(stamp);
    if (stamp == stop_stamp) return 0;
  }
}

Side ping_pong(std::shared_ptr<Link> link, End end) {
  return [link = std::move(link), end] { return end == End::near ? lead(*link) : echo(*link); };
}

Rows measure_small() {
  const Iceoryx iceoryx(4 * kib);
  const Shared<Lines> lines;
  const std::string domain = unique_name();
  const auto times = interleave_pair(rounds, [&](End end) -> std::vector<Side> {
    return {ping_pong(tensorlease_link(domain, end, 4 * kib, Waiting::poll), end),
            ping_pong(iceoryx.link(end), end),
            ping_pong(bare_link(*lines, end, Waiting::poll), end)};
  });
  return {{.name = small_case,
           .unit = "µs",
           .ours = times[0],
           .peer = times[1],
           .peer_name = "iceoryx",
           .target = 0.7},
          {.name = bare_case,
           .unit = "µs",
           .ours = times[0],
           .peer = times[2],
           .peer_name = "bare cache line",
           .target = 4}};
}

Rows measure_large() {
  // Each size has its own domain, so that neither side disturbs the other's heap.
  const std::string large = unique_name();
  const std::string small = unique_name();
  const auto times = interleave_pair(rounds, [&](End end) -> std::vector<Side> {
    return {ping_pong(tensorlease_link(large, end, gib, Waiting::poll), end),
            ping_pong(tensorlease_link(small, end, 4 * kib, Waiting::poll), end)};
  });
  return {{.name = large_case,
           .unit = "µs",
           .ours = times[0],
           .peer = times[1],
           .peer_name = "ours at 4 KiB",
           .target = 1.2}};
}

}  // namespace

Measurement handoff_small() { return {{small_case, bare_case}, measure_small}; }
Measurement handoff_large() { return {{large_case}, measure_large}; }

}  // namespace bench
