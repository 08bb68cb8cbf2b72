// SPDX-License-Identifier: Apache-2.0
// These cases measure the memory and the time that each of a million live tensors costs.
#include <sys/resource.h>

#include <algorithm>
#include <atomic>

#include "host/cases.hpp"
#include "host/stamp.hpp"
#include "support/process.hpp"
#include "support/rounds.hpp"
#include "support/shared.hpp"

namespace bench {
namespace {

constexpr const char* bytes_case = "live-tensors-bytes";
constexpr const char* time_case = "live-tensors-time";
constexpr std::size_t rounds = 5;
constexpr std::int64_t many = 1'000'000;
constexpr std::int64_t few = 100'000;
constexpr std::int64_t tensor_bytes = 64;
constexpr double allowed_bytes = 256;

struct PerTensor {
  double microseconds = 0;
  double shared_bytes = 0;
};

tensorlease::Domain open_with_few_descriptors(const std::string& name) {
  const rlimit limit{64, 64};
  check_call(setrlimit(RLIMIT_NOFILE, &limit) == 0, "setrlimit");
  return tensorlease::Domain::open(name);
}

/// Sends `count` tensors through a new domain to a process that keeps them all, then drops them.
PerTensor keep_alive(std::int64_t count) {
  const Shared<PerTensor> result;
  const Shared<std::atomic<std::int64_t>> start;
  const Barrier barrier(2);
  const std::string name = unique_name();

  const auto producer = [&] {
    const auto domain = open_with_few_descriptors(name);
    const auto queue = domain.queue("tensors");
    barrier.wait();
    *start = now_ns();
    for (std::int64_t index = 0; index < count; ++index) {
      queue.send({{tensor_name, stamped(domain, tensor_bytes, index)}});
    }
    barrier.wait();
  };
  const auto consumer = [&] {
    const auto domain = open_with_few_descriptors(name);
    const auto queue = domain.queue("tensors");
    std::vector<tensorlease::Tensor> kept(count);
    barrier.wait();
    for (auto& tensor : kept) tensor = next_message(queue).at(tensor_name);
    const std::int64_t gather_ns = now_ns() - *start;

    const auto stats = domain.stats();
    check(stats.held.storages >= kept.size(), "fewer storages are live than tensors were sent");
    for (std::int64_t index = 0; index < count; ++index) {
      check(stamp_of(kept[index]) == index, "a kept tensor was overwritten");
    }

    const std::int64_t release_start = now_ns();
    kept.clear();
    const std::int64_t total_ns = gather_ns + now_ns() - release_start;
    const auto tensors = static_cast<double>(count);
    *result = {static_cast<double>(total_ns) / 1e3 / tensors,
               static_cast<double>(stats.committed_bytes) / tensors};
    barrier.wait();
  };
  run_workers({{Cores::first, producer}, {Cores::second, consumer}});
  return *result;
}

Rows measure() {
  double most_bytes = 0;
  const auto time_many = [&] {
    const PerTensor cost = keep_alive(many);
    most_bytes = std::max(most_bytes, cost.shared_bytes);
    return cost.microseconds;
  };
  const auto times = interleave(rounds, {time_many, [] { return keep_alive(few).microseconds; }});
  return {{.name = bytes_case,
           .unit = "B",
           .ours = most_bytes,
           .peer = tensor_bytes,
           .peer_name = "its data",
           .target = allowed_bytes / tensor_bytes},
          {.name = time_case,
           .unit = "µs",
           .ours = times[0],
           .peer = times[1],
           .peer_name = "ours at 100,000",
           .target = 1.5}};
}

}  // namespace

Measurement live_tensors() { return {{bytes_case, time_case}, measure}; }

}  // namespace bench
