// SPDX-License-Identifier: Apache-2.0
// This program measures a message of one GPU tensor in steady state. On the simulated driver it
// counts the driver calls, at both ends and on all their threads. On a real driver it times the
// messages.
#include <algorithm>
#include <array>
#include <atomic>
#include <iostream>
#include <thread>

#include "support/cuda_sim/control.hpp"
#include "support/gpu/gpu.hpp"
#include "support/process.hpp"
#include "support/rounds.hpp"
#include "support/shared.hpp"
#include "support/suite.hpp"
#include "tensorlease/cuda.hpp"
#include "tensorlease/tensorlease.hpp"

namespace bench {
namespace {

namespace cuda = tensorlease::cuda;
namespace gpu = tensorlease::test::gpu;
namespace sim = tensorlease::test::sim;

constexpr int warm_up = 100;
constexpr int messages = 1000;
constexpr std::size_t bytes = 4096;

enum class Source : std::uint8_t { pool, block, chunks };

struct Costs {
  std::atomic<std::int64_t> calls;
  std::atomic<std::int64_t> slow_calls;
  std::atomic<std::int64_t> nanoseconds;
};

// Counts the driver calls that open or close a handle, create an event, or block.
std::int64_t slow_calls() {
  std::int64_t count = 0;
  for (const char* call :
       {"cuIpcOpenMemHandle", "cuIpcCloseMemHandle", "cuIpcOpenEventHandle", "cuEventCreate",
        "cuMemImportFromShareableHandle", "cuMemMap", "cuMemUnmap", "cuMemCreate", "cuMemAlloc",
        "cuMemFree", "cuMemHostRegister", "cuMemHostUnregister", "cuStreamSynchronize",
        "cuEventSynchronize", "cuCtxSynchronize"}) {
    count += sim::calls(call);
  }
  return count;
}

// Runs `step` to warm up, then runs it for the measured messages and adds their cost to `costs`.
void measure_steps(Costs& costs, const Barrier& barrier, const std::function<void()>& step) {
  const bool counts = sim::active();
  for (int i = 0; i < warm_up; ++i) step();
  barrier.wait();
  if (counts) costs.calls -= sim::calls(), costs.slow_calls -= slow_calls();
  const auto round = [&] {
    const std::int64_t start = now_ns();
    for (int i = 0; i < messages; ++i) step();
    barrier.wait();
    return static_cast<double>(now_ns() - start);
  };
  // The rounds share their processes, since starting CUDA can take seconds.
  if (!counts) {
    costs.nanoseconds = static_cast<std::int64_t>(interleave(5, {round}).front());
    return;
  }
  round();
  // The sleep lets the background threads finish their work, whose calls count too.
  std::this_thread::sleep_for(50ms);
  costs.calls += sim::calls();
  costs.slow_calls += slow_calls();
}

// Sends the messages from a producer to a consumer, which answers each. On the simulated driver,
// the producer's stream is paused until the consumer has ordered its own stream, since a fence that
// has already passed costs the consumer nothing.
void exchange(Source source, bool all_streams, Costs& costs) {
  const Barrier barrier(2);
  const std::string name = unique_name();
  const auto producer = [&] {
    gpu::use_device();
    const auto domain = tensorlease::Domain::open(name);
    const auto tensors = domain.queue("tensors");
    const auto answers = domain.queue("answers");
    const gpu::Stream stream;
    const gpu::Memory block(bytes);
    const auto segment = source == Source::chunks ? std::make_unique<gpu::Segment>(1) : nullptr;
    void* data = gpu::pointer(segment ? segment->get() : block.get());
    const bool held_up = sim::active();
    measure_steps(costs, barrier, [&] {
      if (held_up) sim::pause();
      tensors.send({{"t", source == Source::pool
                              ? cuda::empty(domain, {bytes}, tensorlease::uint8, 0, stream.get())
                              : cuda::share(domain, data, bytes, stream.get(), nullptr)}});
      check(answers.receive().has_value(), "no answer came");
      if (held_up) sim::resume();
      while (held_up && sim::live("work") != 0) std::this_thread::yield();
    });
    barrier.wait();
    check(cuda::collect(domain, 10s), "the consumer kept a block open");
    barrier.wait();
  };
  const auto consumer = [&] {
    gpu::use_device();
    const auto domain = tensorlease::Domain::open(name);
    const auto tensors = domain.queue("tensors");
    const auto answers = domain.queue("answers");
    const gpu::Stream stream;
    measure_steps(costs, barrier, [&] {
      const tensorlease::Tensor tensor = tensors.receive().value().at("t");
      cuda::use_on(tensor, stream.get());
      if (all_streams) cuda::hold_for_all_streams(tensor);
      answers.send({});
    });
    barrier.wait();
    barrier.wait();
  };
  run_workers({{Cores::first, producer}, {Cores::second, consumer}});
}

struct Variant {
  const char* name;
  Source source;
  bool all_streams;
};

constexpr std::array variants{
    Variant{"pool", Source::pool, false}, Variant{"cudamalloc", Source::block, false},
    Variant{"vmm", Source::chunks, false}, Variant{"all-streams", Source::block, true}};

Measurement count_calls(const Variant& variant) {
  const std::string calls = std::string("cuda-calls-") + variant.name;
  const std::string slow = std::string("cuda-slow-calls-") + variant.name;
  const auto measure = [=]() -> Rows {
    const Shared<Costs> costs;
    exchange(variant.source, variant.all_streams, *costs);
    const auto row = [](const std::string& name, std::int64_t count, double target) {
      return Row{name, "calls", static_cast<double>(count), messages, "messages", target};
    };
    return {row(calls, costs->calls, 8), row(slow, costs->slow_calls, 0)};
  };
  return {{calls, slow}, measure};
}

// Prints the times as plain figures, since this program has no peer to compare them with.
int time_on_hardware() {
  for (const Variant& variant : variants) {
    const Shared<Costs> costs;
    exchange(variant.source, variant.all_streams, *costs);
    std::cout << variant.name << ": " << static_cast<double>(costs->nanoseconds) / 1e3 / messages
              << " µs to make, send, receive, order and answer one tensor\n"
              << std::flush;
  }
  return 0;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  if (!tensorlease::test::sim::active()) return bench::time_on_hardware();
  std::vector<bench::Measurement> measurements;
  measurements.reserve(bench::variants.size());
  for (const bench::Variant& variant : bench::variants) {
    measurements.push_back(bench::count_calls(variant));
  }
  return bench::run_suite(argc, argv, measurements);
}
