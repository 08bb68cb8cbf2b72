// SPDX-License-Identifier: Apache-2.0
// Tests that work on a GPU tensor is ordered between the streams of different processes.
#include <cstdlib>
#include <thread>

#include "on_gpu.hpp"

namespace tensorlease::test {
namespace {

// Each test runs with both kinds of fence. Children inherit the choice.
struct Ordering : OnGpu, ::testing::WithParamInterface<const char*> {
  Ordering() { setenv("TENSORLEASE_CUDA_FENCE", GetParam(), 1); }
  ~Ordering() override { unsetenv("TENSORLEASE_CUDA_FENCE"); }

  static bool by_counter() { return GetParam() == std::string("counter"); }

  // Starts a process that sends a tensor of pattern 1, whose kernel waits for the first post.
  [[nodiscard]] Child start_slow_producer() const {
    return start([](Parent& parent) {
      const Side side(parent);
      side.warm_up();
      gpu::Gate gate(side.stream.get());
      side.send(side.pooled(1));
      if (parent.await() == "fault") {
        sim::fault();
      } else {
        std::this_thread::sleep_for(100ms);
        gate.open();
      }
      parent.await();
    });
  }
};

INSTANTIATE_TEST_SUITE_P(Fence, Ordering, ::testing::Values("counter", "event"),
                         [](const auto& kind) { return kind.param; });

TEST_P(Ordering, AReaderStartsAfterASlowWriter) {
  Child producer = start_slow_producer();
  const Tensor tensor = receive();
  EXPECT_FALSE(cuda::wait(tensor, 0s));
  if (by_counter()) {
    cuda::use_on(tensor, stream.get());
    EXPECT_FALSE(stream.idle());
  }
  producer.post();
  EXPECT_TRUE(holds(tensor, 1));
  EXPECT_TRUE(cuda::wait(tensor, wait_limit));
  dismiss(producer);
}

TEST_P(Ordering, DataOrdersTheDefaultStreamIfNoneIsNamed) {
  Child producer = start_slow_producer();
  const Tensor tensor = receive();
  producer.post();
  EXPECT_TRUE(gpu::holds_pattern(address_of(tensor), bytes, 1, nullptr));
  dismiss(producer);
}

TEST_P(Ordering, AnEagerProducerCannotOverwriteWhatASlowStreamHasYetToRead) {
  Child producer = start([](Parent& parent) {
    const Side side(parent);
    std::uint32_t seed = 1;
    side.send(side.pooled(seed));
    while (parent.await() != "leave") {
      for (int i = 0; i < 20; ++i) {
        static_cast<void>(side.pooled(0));
        side.stream.synchronize();
        std::this_thread::sleep_for(2ms);
      }
      parent.post();
      side.send(side.pooled(++seed));
    }
  });
  warm_up();
  const gpu::Checker checker;
  const gpu::Stream unnamed;
  for (const bool named : {true, false}) {
    CUstream reader = named ? stream.get() : unnamed.get();
    const std::uint32_t seed = named ? 1 : 2;
    Tensor tensor = receive();
    ASSERT_TRUE(holds(tensor, seed));
    if (!named) cuda::hold_for_all_streams(tensor);
    gpu::Gate gate(reader);
    checker.check(address_of(tensor), bytes, seed, reader);
    tensor = {};
    producer.ask();
    gate.open();
    EXPECT_EQ(checker.wrong_bytes(reader), 0U) << (named ? "named" : "unnamed");
  }
  dismiss(producer);
}

TEST_P(Ordering, AForwardersFenceStandsForTheOnesBeforeIt) {
  Child producer = start_slow_producer();
  Child forwarder = start([](Parent& parent) {
    const Side side(parent);
    const Tensor tensor = side.receive();
    parent.post();
    cuda::use_on(tensor, side.stream.get());
    side.send(tensor);
    parent.await();
  });
  forwarder.await();
  producer.post();
  EXPECT_TRUE(holds(receive(), 1));
  dismiss(forwarder);
  dismiss(producer);
}

TEST_P(Ordering, ATensorThatIsSentAgainIsOrderedAgain) {
  Child consumer = start_consumer();
  const Tensor tensor = pooled(1);
  for (std::uint32_t seed = 2; seed < 5; ++seed) {
    gpu::delay(30ms, stream.get());
    send(fill(tensor, seed));
    consumer.ask("take " + std::to_string(seed));
  }
  dismiss(consumer);
  if (sim::active() && !by_counter()) {
    EXPECT_GE(sim::calls("cuIpcGetEventHandle"), 1);
  }
}

TEST_P(Ordering, AnEventCanBeSharedOnItsOwn) {
  Child waiter = start([](Parent& parent) {
    const Side side(parent);
    const Tensor event = side.receive();
    EXPECT_FALSE(cuda::wait(event, 20ms));
    parent.post();
    cuda::use_on(event, side.stream.get());
    side.stream.synchronize();
    EXPECT_TRUE(cuda::wait(event, 0s));
  });
  warm_up();
  gpu::Gate gate(stream.get());
  send(cuda::record_event(domain, 0, stream.get()));
  waiter.await();
  gate.open();
  waiter.join();
}

TEST_P(Ordering, AProducersDeathNeverHangsAConsumer) {
  {
    Child producer = start_slow_producer();
    const Tensor tensor = receive();
    if (by_counter()) cuda::use_on(tensor, stream.get());
    producer.kill();
    EXPECT_TRUE(eventually([&] { return stream.idle(); }));
    EXPECT_ERROR(cuda::use_on(tensor, stream.get()), ProducerGone, "before its work");
    EXPECT_ERROR(cuda::wait(tensor), ProducerGone);
  }
  EXPECT_TRUE(eventually([&] { return domain.stats().device_held == Usage(); }));
}

TEST_P(Ordering, AProducersFaultNeverHangsAConsumer) {
  SKIP_UNLESS_SIMULATED();
  Child producer = start_slow_producer();
  const Tensor tensor = receive();
  if (by_counter()) cuda::use_on(tensor, stream.get());
  producer.post("fault");
  EXPECT_ERROR(cuda::wait(tensor, wait_limit), ProducerGone, "failed");
  EXPECT_TRUE(eventually([&] { return stream.idle(); }));
}

using SimulatedOrdering = OnGpu;

TEST_F(SimulatedOrdering, ADriverThatCannotRegisterTheHeapFallsBackOnEvents) {
  Child producer = start([](Parent& parent) {
    sim::set("register_shared", 0);
    const Side side(parent);
    for (std::uint32_t seed = 0; parent.await() != "leave"; ++seed) {
      gpu::delay(5ms, side.stream.get());
      side.send(side.pooled(seed));
    }
    // The events are reused, so only one batch of them is ever exported.
    EXPECT_EQ(sim::calls("cuIpcGetEventHandle"), 20);
    EXPECT_EQ(sim::calls("cuStreamSynchronize"), 1);
  });
  for (std::uint32_t seed = 0; seed < 30; ++seed) {
    producer.post();
    EXPECT_TRUE(holds(receive(), seed));
  }
  dismiss(producer);
}

// The other process's fence point follows ours, so our stream must write ours before it waits.
TEST_F(SimulatedOrdering, ThreadsThatSendAndReceiveOnOneStreamCannotDeadlockIt) {
  Child other = start([](Parent& parent) {
    const Side side(parent);
    side.warm_up();
    const Tensor theirs = side.receive();
    EXPECT_TRUE(side.holds(theirs, 1));
    parent.post();
    EXPECT_TRUE(eventually([&] { return !cuda::wait(theirs, 0s); }));
    cuda::use_on(theirs, side.stream.get());
    parent.ask(side.domain.ticket(side.pooled(2)));
  });
  const Tensor ours = pooled(1);
  send(ours);
  other.await();

  gpu::Gate gate(stream.get());
  sim::set("stall_write_ms", 300);
  std::jthread sender([&] { send(ours); });
  const Tensor answer = redeem(other.await());
  cuda::use_on(answer, stream.get());
  sender.join();
  gate.open();
  ASSERT_TRUE(eventually([&] { return stream.idle(); }));
  EXPECT_TRUE(holds(answer, 2));
  dismiss(other);
}

TEST_F(SimulatedOrdering, ADriverWithoutContextEventsStillWaitsForEveryStream) {
  start([](Parent& parent) {
    sim::set("driver_version", 12020);
    const Side side(parent);
    const gpu::Stream other;
    Tensor tensor = side.pooled(1);
    cuda::hold_for_all_streams(tensor);
    gpu::Gate gate(other.get());
    tensor = {};
    EXPECT_TRUE(stays([&] { return side.domain.stats().device_held.storages == 1; }));
    gate.open();
    EXPECT_TRUE(eventually([&] { return side.domain.stats().device_held == Usage(); }));
  }).join();
}

}  // namespace
}  // namespace tensorlease::test
