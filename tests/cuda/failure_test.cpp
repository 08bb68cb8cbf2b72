// SPDX-License-Identifier: Apache-2.0
// Tests GPU tensors under deaths, forks and driver errors.
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "on_gpu.hpp"

namespace tensorlease::test {
namespace {

using gpu::Memory;
using gpu::Segment;
using Death = OnGpu;
using SimulatedDeath = OnGpu;
using Fork = OnGpu;
using SimulatedErrors = OnGpu;
using SlowSimulatedErrors = OnGpu;

// Returns whether so many descriptors wait in this process's sockets, which is the descriptor
// store. gVisor does not tell, so there any number is accepted.
bool stores_fds(int expected) {
  std::optional<int> count;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fdinfo")) {
    std::ifstream info(entry.path());
    for (std::string word; info >> word;) {
      if (int waiting = 0; word == "scm_fds:" && info >> waiting)
        count = count.value_or(0) + waiting;
    }
  }
  return count.value_or(expected) == expected;
}

TEST_F(Death, AKilledConsumersHoldsEndAfterTheQuarantine) {
  auto memory = allocate<Memory>(2 * mib);
  const std::weak_ptr<Memory> alive = memory;
  Child consumer = start_consumer();
  send(shared(std::exchange(memory, nullptr), 1));
  consumer.ask("take 1");
  consumer.stop();
  EXPECT_TRUE(stays([&] { return cuda::collect(domain, 0s), !alive.expired(); }));

  const auto killed = std::chrono::steady_clock::now();
  consumer.kill();
  EXPECT_TRUE(eventually([&] { return cuda::collect(domain, 0s), alive.expired(); }));
  EXPECT_GE(std::chrono::steady_clock::now() - killed, 390ms);
}

TEST_F(SimulatedDeath, AKilledConsumersLateWritesNeverReachTheNextTensor) {
  sim::set("late_writes_ms", 150);
  Child consumer = start([](Parent& parent) {
    sim::set("late_writes_ms", 150);
    const Side side(parent);
    const Tensor tensor = side.receive();
    EXPECT_TRUE(side.holds(tensor, 1));
    const gpu::Gate gate(side.stream.get());
    static_cast<void>(side.fill(tensor, 2));
    parent.post_and_linger();
  });
  Tensor tensor = pooled(1);
  const CUdeviceptr address = address_of(tensor);
  send(std::exchange(tensor, {}));
  const Tensor keeps_the_block = pooled(3);
  consumer.await();
  consumer.kill();
  EXPECT_TRUE(eventually([&] {
    cuda::collect(domain, 0s);
    tensor = {};
    tensor = pooled(4);
    return address_of(tensor) == address;
  }));
  EXPECT_TRUE(stays([&] { return holds(tensor, 4); }) && stays([&] { return holds(tensor, 4); }));
  sim::set("late_writes_ms", 0);
}

TEST_F(Death, PoolTensorsOutliveTheirProducerAndThenLeaveNothing) {
  Child producer = start([](Parent& parent) {
    const Side side(parent);
    side.send(side.pooled(1));
    side.send(side.pooled(2));
    side.stream.synchronize();
    parent.post_and_linger();
  });
  producer.await();
  producer.kill();
  EXPECT_TRUE(eventually([&] { return domain.stats().members.size() == 1; }));

  Child latecomer = start_consumer();
  latecomer.ask("take 1");
  dismiss(latecomer);
  EXPECT_TRUE(stays([] { return stores_fds(1); }) && stays([] { return stores_fds(1); }));
  EXPECT_TRUE(holds(receive(), 2));
  EXPECT_TRUE(eventually([&] { return stores_fds(0) && domain.stats().device_mapped == Usage(); }));
}

TEST_F(Death, AProducerThatExitsLetsItsWorkFinishFirst) {
  Child producer = start([](Parent& parent) {
    const Side side(parent);
    gpu::delay(200ms, side.stream.get());
    side.send(side.pooled(1));
    std::exit(0);
  });
  EXPECT_TRUE(holds(receive(), 1));
  producer.join();
}

TEST_F(Death, ForeignMemoryEndsWithItsProducerButTheMessageDoesNot) {
  Child producer = start([](Parent& parent) {
    const Side side(parent);
    const auto memory = allocate<Memory>(2 * mib);
    const auto segment = allocate<Segment>(1);
    put(side.queue, {{"seen block", side.shared(memory, 1)},
                     {"same block", side.shared(memory, 2, mib)},
                     {"seen chunk", side.shared(segment, 3)},
                     {"same chunk", side.shared(segment, 4, bytes)},
                     {"new chunk", side.shared(allocate<Segment>(1), 5)},
                     {"host", filled(side.domain, kib, 6)}});
    side.stream.synchronize();
    parent.post_and_linger();
  });
  {
    const Message message = next(queue);
    EXPECT_TRUE(holds(message.at("seen block"), 1));
    EXPECT_TRUE(holds(message.at("seen chunk"), 3));
    producer.await();
    producer.kill();
    EXPECT_ERROR(message.at("same block").data(), ProducerGone, "cuda::copy");
    EXPECT_ERROR(message.at("new chunk").data(), ProducerGone, "cuda::copy");
    EXPECT_TRUE(holds(message.at("same chunk"), 4));
    EXPECT_TRUE(is_filled(message.at("host"), 6));
  }
  EXPECT_TRUE(eventually([&] { return domain.stats().device_mapped == Usage(); }));
  domain.check_no_leaks(wait_limit);
}

TEST_F(SimulatedDeath, AnOpenThatFailsWhileItsProducerDiesSaysSo) {
  Child producer = start([](Parent& parent) {
    const Side side(parent);
    side.send(side.shared(allocate<Memory>(2 * mib), 1));
    parent.post_and_linger();
  });
  producer.await();
  const Tensor tensor = receive();
  const std::int64_t opens = sim::calls("cuIpcOpenMemHandle");
  sim::fail("cuIpcOpenMemHandle", CUDA_ERROR_INVALID_HANDLE);
  const std::jthread user([&] { EXPECT_ERROR(tensor.data(), ProducerGone, "has ended"); });
  EXPECT_TRUE(eventually([&] { return sim::calls("cuIpcOpenMemHandle") > opens; }));
  producer.kill();
}

TEST_F(Death, AProducerStaysAMemberOnlyWhileOthersNeedIt) {
  Child producer = start([](Parent& parent) {
    const std::size_t threads = (gpu::use_device(), thread_count());
    {
      const Side side(parent);
      side.send(side.shared(allocate<Memory>(2 * mib), 1));
      side.send(side.pooled(2));
      side.stream.synchronize();
    }
    parent.ask();
    if (sim::active()) {
      EXPECT_TRUE(eventually([&] { return thread_count() <= threads; }));
      EXPECT_EQ(sim::live("mappings"), 0);
    }
  });
  producer.await();
  EXPECT_TRUE(stays([&] { return domain.stats().members.size() == 2; }));
  EXPECT_TRUE(holds(receive(), 1));
  EXPECT_TRUE(eventually([&] { return domain.stats().members.size() == 1; }));
  EXPECT_TRUE(holds(receive(), 2));
  producer.post();
  producer.join();
}

TEST_F(Fork, AChildOfACudaProcessIsToldToSpawnAndHoldsUpNobody) {
  Tensor tensor = pooled(1);
  const Tensor host = filled(domain, kib, 2);
  static_cast<void>(cuda::pin(host, 0, stream.get()));
  send(tensor);
  Child child = Child::fork([&](Parent& parent) {
    const std::int64_t calls = sim::active() ? sim::calls() : 0;
    EXPECT_ERROR(cuda::empty(domain, {4}, float32), DeviceError, "spawn or forkserver");
    EXPECT_ERROR(tensor.data(), DeviceError, "spawn or forkserver");
    EXPECT_ERROR(send(tensor), DeviceError, "inherited");
    EXPECT_ERROR(domain.ticket(tensor), DeviceError, "inherited");
    EXPECT_TRUE(is_filled(host, 2));
    // The child does hold a tensor that it receives, and can pass that tensor on.
    send(receive());
    parent.ask();
    tensor = {};
    EXPECT_EQ(sim::active() ? sim::calls() : 0, calls);
  });
  child.await();
  tensor = {};
  EXPECT_TRUE(holds(receive(), 1));
  EXPECT_TRUE(eventually([&] { return domain.stats().device_held == Usage(); }));
  child.post();
  child.join();
}

// The program starts CUDA by itself, and the library has only a host tensor.
TEST_F(Fork, AChildDoesNotKeepItsKilledParentAlive) {
  Child user = start([](Parent& parent) {
    gpu::use_device();
    const pid_t child = ::fork();
    if (child == 0) {
      ::sleep(30);
      ::_exit(0);
    }
    const Tensor tensor = filled(Domain::open(parent.arg(0)), kib, 1);
    parent.post_and_linger(std::to_string(child));
  });
  const pid_t orphan = std::stoi(user.await());
  EXPECT_EQ(domain.stats().held.storages, 1U);
  user.kill_unreaped();
  EXPECT_TRUE(eventually(10s, [&] { return domain.stats().held == Usage(); }));
  EXPECT_EQ(::kill(orphan, SIGKILL), 0);
}

TEST_F(Fork, CountingDevicesLeavesCudaToTheChildren) {
  const auto count_then_fork = [](Parent& parent) {
    EXPECT_EQ(std::to_string(cuda::device_count()), parent.arg(1));
    Child::fork([&](Parent&) {
      const Side side(parent);
      EXPECT_TRUE(side.holds(side.pooled(1), 1));
    }).join();
  };
  start(count_then_fork, std::to_string(cuda::driver_info().devices.size())).join();
}

TEST(SimulatedDevices, AreCountedAsTheDriverCountsThem) {
  Child::exec([](Parent&) {
    for (const auto& [list, count] : std::initializer_list<std::pair<const char*, int>>{
             {"", 0}, {"1", 1}, {"1,0", 2}, {"0,7,1", 1}, {"-1", 0}, {"0,0", 0}, {"GPU-22,0", 2}}) {
      set_environment("CUDA_VISIBLE_DEVICES", list);
      EXPECT_EQ(cuda::device_count(), count) << list;
    }
    EXPECT_EQ(sim::calls("cuInit"), 0);
  }).join();
}

TEST_F(SimulatedErrors, ThatNeedARestartFailASendersFence) {
  for (const std::string error : {"226", "721", "810", "911"}) {
    Child producer = start(
        [](Parent& parent) {
          const Side side(parent);
          side.warm_up();
          const gpu::Gate gate(side.stream.get());
          side.send(side.pooled(1));
          sim::fail("cuStreamQuery", static_cast<CUresult>(std::stoi(parent.arg(1))), 0, INT32_MAX);
          parent.await();
        },
        error);
    EXPECT_ERROR(cuda::wait(receive(), 5s), ProducerGone, "failed");
  }
}

TEST_F(SimulatedErrors, OfRegistrationLeaveCopiesStagedAndCountersOn) {
  for (const CUresult error : {CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN}) {
    start(
        [](Parent& parent) {
          const Side side(parent);
          sim::fail("cuMemHostRegister", static_cast<CUresult>(std::stoi(parent.arg(1))), 0,
                    INT32_MAX);
          side.send(cuda::copy(side.domain, filled(side.domain, mib, 7), 0, side.stream.get()));
          EXPECT_TRUE(is_filled(cuda::to_host(side.domain, side.receive(), side.stream.get()), 7));
          EXPECT_ERROR(cuda::pin(filled(side.domain, kib, 1)), Error, "cuMemHostRegister");
          sim::stop_failing();
          EXPECT_TRUE(eventually(5s, [&] {
            const std::int64_t events = sim::calls("cuEventRecord");
            side.send(side.pooled(1));
            return side.holds(side.receive(), 1) && sim::calls("cuEventRecord") == events;
          }));
        },
        std::to_string(error))
        .join();
  }
}

// Sends and receives every kind of memory. If a driver call fails, it must throw `Error` or work.
void use_everything(const Side& side, const std::shared_ptr<Memory>& memory,
                    const std::shared_ptr<Segment>& segment, const Message& received) {
  cuda::use_on(received, side.stream.get());
  cuda::hold_for_all_streams(received.at("pool"));
  const Tensor upload = cuda::copy(side.domain, filled(side.domain, kib, 7), 0, side.stream.get());
  const auto share = [&](const auto& owner) {
    return cuda::share(side.domain, gpu::pointer(owner->get()), kib, side.stream.get(), owner);
  };
  const Queue loop = side.domain.queue("loop", {.temporary = true});
  put(loop, {{"upload", upload},
             {"block", share(memory)},
             {"chunk", share(segment)},
             {"forwarded", received.at("block")},
             {"event", cuda::record_event(side.domain, 0, side.stream.get())}});
  EXPECT_TRUE(is_filled(cuda::to_host(side.domain, next(loop).at("upload"), side.stream.get()), 7));
  const Tensor back = cuda::to_host(side.domain, received.at("chunk"), side.stream.get());
  EXPECT_EQ(back.data<std::uint8_t>()[5], gpu::pattern(3, 5));
}

// Makes one driver call fail, and posts whether that call was reached. Each trial runs in a new
// process, so that first uses fail too.
void fail_one_call(Parent& parent) {
  const std::string& order = parent.arg(1);
  set_environment("TENSORLEASE_CUDA_FENCE", order.substr(0, order.find(' ')));
  const Side side(parent);
  const auto memory = allocate<Memory>(2 * mib);
  const auto segment = allocate<Segment>(1);
  const auto live = [] {
    return std::vector{sim::live("imports"), sim::live("handles"), sim::live("mappings"),
                       sim::live("reservations"), sim::live("bytes")};
  };
  const auto before = live();
  Message received = next(side.queue);

  sim::fail("*", CUDA_ERROR_UNKNOWN, std::stoi(order.substr(order.find(' '))));
  try {
    use_everything(side, memory, segment, received);
  } catch (const DeviceError&) {
    use_everything(side, memory, segment, received);
  }
  received = {};
  EXPECT_TRUE(eventually([&] { return cuda::collect(side.domain) && live() == before; })) << order;
  const bool reached = sim::stop_failing() != 0;
  EXPECT_EQ(memory.use_count() + segment.use_count(), 2) << order;
  parent.post(reached ? "reached" : "");
}

TEST_F(SlowSimulatedErrors, AFailureOfAnyDriverCallIsSurvivedAndLeaksNothing) {
  const Message message{{"pool", pooled(1)},
                        {"block", shared(allocate<Memory>(2 * mib), 2)},
                        {"chunk", shared(allocate<Segment>(1), 3)}};
  for (const std::string fence : {"counter", "event"}) {
    int call = 0;
    for (bool reached = true; reached && !HasFailure(); ++call) {
      put(queue, message);
      Child child =
          start([](Parent& parent) { fail_one_call(parent); }, fence + " " + std::to_string(call));
      reached = !child.await().empty();
      child.join();
    }
    EXPECT_GT(call, 100) << fence;
  }
}

}  // namespace
}  // namespace tensorlease::test
