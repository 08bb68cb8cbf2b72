// SPDX-License-Identifier: Apache-2.0
// These cases compare the memory committed with the memory held, for tensors of random sizes.
#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>
#include <random>

#include "host/cases.hpp"
#include "host/stamp.hpp"
#include "support/process.hpp"
#include "support/shared.hpp"

namespace bench {
namespace {

constexpr std::array<std::uint64_t, 3> seeds = {1, 2, 3};
constexpr std::int64_t messages = 100'000;
constexpr std::int64_t smallest = kib;
constexpr std::int64_t largest = 64 * mib;
constexpr std::size_t queue_capacity = 4;
constexpr std::size_t window = 8;

using Distribution = std::int64_t (*)(std::mt19937_64&);

std::int64_t uniform(std::mt19937_64& random) {
  return std::uniform_int_distribution<std::int64_t>(smallest, largest)(random);
}

std::int64_t log_uniform(std::mt19937_64& random) {
  return std::llround(
      std::exp2(std::uniform_real_distribution(std::log2(smallest), std::log2(largest))(random)));
}

/// These counters are in bytes. Each allocation and release changes them under one mutex, so `held`
/// is never ahead of or behind what the allocator sees.
struct HeapUsage {
  std::uint64_t held = 0;
  std::uint64_t peak_held = 0;
  std::uint64_t peak_committed = 0;

  [[nodiscard]] double ratio() const {
    return static_cast<double>(peak_committed) / static_cast<double>(peak_held);
  }
};

HeapUsage churn(Distribution size_of, std::uint64_t seed) {
  const Shared<HeapUsage> usage;
  const Mutex mutex;
  const Barrier ready(2);
  const std::string name = unique_name();

  const auto producer = [&] {
    const auto domain = tensorlease::Domain::open(name);
    const auto queue = domain.queue("sizes", {.capacity = queue_capacity});
    std::mt19937_64 random(seed);
    ready.wait();
    for (std::int64_t index = 0; index < messages; ++index) {
      std::unique_lock lock(mutex);
      const auto tensor = stamped(domain, size_of(random), index);
      usage->held += tensor.nbytes();
      usage->peak_held = std::max(usage->peak_held, usage->held);
      usage->peak_committed = std::max(usage->peak_committed, domain.stats().committed_bytes);
      lock.unlock();
      queue.send({{tensor_name, tensor}});
    }
  };
  const auto consumer = [&] {
    const auto queue = tensorlease::Domain::open(name).queue("sizes", {.capacity = queue_capacity});
    std::mt19937_64 random(~seed);
    struct Kept {
      tensorlease::Tensor tensor;
      std::int64_t stamp = 0;
    };
    std::array<Kept, window> kept;
    ready.wait();
    for (std::int64_t index = 0; index < messages; ++index) {
      Kept arrived{next_message(queue).at(tensor_name), index};
      Kept& place = kept.at(random() % window);
      const std::scoped_lock lock(mutex);
      if (place.tensor) {
        check(stamp_of(place.tensor) == place.stamp, "a kept tensor was overwritten");
        usage->held -= place.tensor.nbytes();
      }
      place = std::move(arrived);
    }
  };
  run_workers({{Cores::first, producer}, {Cores::second, consumer}});
  return *usage;
}

Measurement worst_of_seeds(const char* name, Distribution size_of) {
  const auto measure = [=]() -> Rows {
    std::array<HeapUsage, seeds.size()> usages;
    std::ranges::transform(seeds, usages.begin(), [=](auto seed) { return churn(size_of, seed); });
    const HeapUsage worst = std::ranges::max(usages, {}, &HeapUsage::ratio);
    return {{.name = name,
             .unit = "MiB",
             .ours = static_cast<double>(worst.peak_committed) / mib,
             .peer = static_cast<double>(worst.peak_held) / mib,
             .peer_name = "peak held",
             .target = 2}};
  };
  return {{name}, measure};
}

}  // namespace

Measurement random_log_uniform() { return worst_of_seeds("random-sizes-log", log_uniform); }
Measurement random_uniform() { return worst_of_seeds("random-sizes-uniform", uniform); }

}  // namespace bench
