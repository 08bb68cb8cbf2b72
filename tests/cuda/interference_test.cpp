// SPDX-License-Identifier: Apache-2.0
// Tests that the library's threads neither stall nor break the program's own use of the GPU.
#include <thread>

#include "on_gpu.hpp"

namespace tensorlease::test {
namespace {

using gpu::Memory;
using gpu::Segment;
using Capture = OnGpu;
using Eviction = OnGpu;
using Rescue = OnGpu;
using SimulatedEviction = OnGpu;
using SlowSimulatedEviction = OnGpu;

// Runs `body` while `stream` captures in the strictest mode, and returns how the capture ended.
CUresult capture(CUstream stream, const std::function<void()>& body) {
  CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  body();
  std::this_thread::sleep_for(60ms);  // The library's threads take several steps in this time.
  CUgraph graph = nullptr;
  const CUresult result = cuStreamEndCapture(stream, &graph);
  if (result == CUDA_SUCCESS) CU(cuGraphDestroy(graph));
  return result;
}

bool holds_nothing(const Domain& domain) {
  const Stats stats = domain.stats();
  return stats.device_held == Usage() && stats.held == Usage();
}

// Counts the calls that wait for the GPU with the driver's lock held, or give memory back.
std::int64_t evictions() {
  return sim::calls("cuIpcCloseMemHandle") + sim::calls("cuMemHostUnregister") +
         sim::calls("cuMemUnmap") + sim::calls("cuMemFree");
}

TEST_F(Rescue, NeedsNoDriverCall) {
  Child producer = start([](Parent& parent) {
    const Side side(parent);
    side.warm_up();
    const gpu::Gate gate(side.stream.get());
    put(side.queue, {{"first", side.pooled(1)}, {"second", side.pooled(2)}});
    parent.post_and_linger();
  });
  Child consumer = start([](Parent& parent) {
    const Side side(parent);
    std::optional<Memory> memory(2 * mib);
    const Message message = next(side.queue);
    cuda::use_on(message, side.stream.get());
    parent.post();
    memory.reset();  // This waits for the stream, and keeps every other thread out of the driver.
    side.stream.synchronize();
    EXPECT_ERROR(cuda::wait(message.at("second")), ProducerGone);
  });
  producer.await();
  consumer.await();
  std::this_thread::sleep_for(50ms);
  producer.kill();
  consumer.join(10s);
}

TEST_F(Capture, SurvivesTensorsThatWereDroppedJustBefore) {
  const gpu::Stream captured;
  for (int round = 0; round < 5; ++round) {
    Tensor on_gpu = pooled(1);
    Tensor pinned = filled(domain, kib, 1);
    static_cast<void>(cuda::pin(pinned));
    for (const Tensor& tensor : {on_gpu, pinned}) cuda::hold_for_all_streams(tensor);
    gpu::delay(10ms, stream.get());
    on_gpu = pinned = {};
    ASSERT_EQ(capture(captured.get(), [] {}), CUDA_SUCCESS);
    EXPECT_TRUE(eventually([&] { return holds_nothing(domain); }));
  }
}

TEST_F(Capture, SurvivesAnotherThreadsFirstUseOfEveryKindOfMemory) {
  Child producer = start([](Parent& parent) {
    const Side side(parent);
    put(side.queue, {{"pool", side.pooled(1)},
                     {"block", side.shared(allocate<Memory>(2 * mib), 2)},
                     {"chunk", side.shared(allocate<Segment>(1), 3)}});
    parent.await();
  });
  const Message message = next(queue);
  const gpu::Stream captured;
  const auto use = [&] {
    for (const Message::Entry& entry : message) {
      const Tensor on_host = cuda::to_host(domain, entry.tensor, stream.get());
      send(cuda::copy(domain, on_host, 0, stream.get()));
    }
  };
  EXPECT_EQ(capture(captured.get(), [&] { std::jthread([&] { EXPECT_NO_THROW(use()); }); }),
            CUDA_SUCCESS);
  for (const std::uint32_t seed : {1, 2, 3}) EXPECT_TRUE(holds(receive(), seed));
  dismiss(producer);
}

TEST_F(Capture, UnderAGuardSurvivesDropsAndRefusesASend) {
  Tensor named = pooled(1);
  Tensor for_all = pooled(2);
  cuda::hold_for_all_streams(for_all);
  const Tensor kept = pooled(3);
  const gpu::Stream other;
  gpu::Gate gate(other.get());
  {
    const cuda::CaptureGuard guard;
    const auto drop_and_send = [&] {
      named = {};
      std::thread([&] { for_all = {}; }).join();
      EXPECT_ERROR(send(kept), InvalidArgument, "capturing a CUDA graph");
    };
    EXPECT_EQ(capture(stream.get(), drop_and_send), CUDA_SUCCESS);
  }
  EXPECT_TRUE(stays([&] { return domain.stats().device_held.storages >= 2; }));
  gate.open();
  EXPECT_TRUE(eventually([&] { return domain.stats().device_held.storages == 1; }));
  send(kept);
  EXPECT_TRUE(holds(receive(), 3));
}

TEST_F(Capture, UnderAGuardRecordsNoWaitForASender) {
  Child producer = start([](Parent& parent) {
    const Side side(parent);
    side.warm_up();
    gpu::delay(300ms, side.stream.get());
    side.send(side.pooled(1));
    parent.await();
  });
  const Tensor tensor = receive();
  const cuda::CaptureGuard guard;
  const auto use = [&] {
    cuda::use_on(tensor, stream.get());
    EXPECT_TRUE(cuda::wait(tensor, 0s));
  };
  EXPECT_EQ(capture(stream.get(), use), CUDA_SUCCESS);
  dismiss(producer);
}

TEST(SimulatedCapture, UnderAGuardSurvivesADriverWithoutContextEvents) {
  Child::exec(
      [](Parent& parent) {
        sim::set("driver_version", 12020);
        const Side side(parent);
        Tensor tensor = side.pooled(1);
        cuda::hold_for_all_streams(tensor);
        {
          const cuda::CaptureGuard guard;
          EXPECT_EQ(capture(side.stream.get(), [&] { tensor = {}; }), CUDA_SUCCESS);
        }
        EXPECT_TRUE(eventually([&] { return holds_nothing(side.domain); }));
      },
      {unique_name()})
      .join();
}

TEST_F(SlowSimulatedEviction, NeverHappensMerelyBecauseTimePasses) {
  const Memory block(2 * mib);
  const Segment segment(1);
  Child consumer = start([](Parent& parent) {
    const Side side(parent);
    cuda::use_on(next(side.queue), side.stream.get());
    static_cast<void>(cuda::pin(filled(side.domain, 4 * mib, 1)));
    parent.ask();
    EXPECT_EQ(evictions(), 0);
    parent.ask();
  });
  const auto cached = [&](CUdeviceptr address) {
    return cuda::share(domain, gpu::pointer(address), kib, stream.get(), nullptr,
                       cuda::Owner::caches);
  };
  const std::int64_t before = evictions();
  put(queue,
      {{"pool", pooled(1)}, {"block", cached(block.get())}, {"chunk", cached(segment.get())}});
  consumer.await();
  EXPECT_FALSE(eventually(6s, [&] { return evictions() != before; }));
  consumer.ask();
  EXPECT_TRUE(cuda::collect(domain, wait_limit));
  EXPECT_EQ(domain.stats().device_mapped, Usage());
  dismiss(consumer);
}

TEST_F(SimulatedEviction, ThatWaitsForTheGpuDelaysNoRelease) {
  Child consumer = start([](Parent& parent) {
    const Side side(parent);
    const gpu::Stream busy;
    EXPECT_TRUE(side.holds(side.receive(), 1));
    Tensor tensor = side.receive();
    EXPECT_TRUE(side.holds(tensor, 2));
    const gpu::Gate stays_closed(busy.get());
    gpu::Gate gate(side.stream.get());
    tensor = {};
    parent.post();
    EXPECT_TRUE(eventually([] { return sim::calls("cuIpcCloseMemHandle") == 1; }));
    gate.open();
    EXPECT_TRUE(eventually(5s, [&] { return holds_nothing(side.domain); }));
  });
  auto memory = allocate<Memory>(2 * mib);
  Tensor kept = shared(std::exchange(memory, nullptr), 1);
  send(kept);
  send(pooled(2));
  consumer.await();
  kept = {};
  consumer.join();
}

TEST_F(SimulatedEviction, FollowsAnOwnerThatFreedItsMemoryUnannounced) {
  sim::set("free_imported");
  Child consumer = start_consumer();
  const auto round = [&](auto memory) {  // NOLINT(performance-*): it frees it
    send(fill(cuda::share(domain, gpu::pointer(memory->get()), bytes, stream.get(), nullptr,
                          cuda::Owner::caches),
              1));
    consumer.ask("take 1");
    consumer.ask("drop");
    EXPECT_TRUE(eventually([&] { return holds_nothing(domain); }));
    EXPECT_EQ(domain.stats().device_mapped.storages, 1U);
    memory.reset();
    EXPECT_TRUE(eventually([&] { return domain.stats().device_mapped == Usage(); }));
  };
  round(allocate<Memory>(2 * mib));
  round(allocate<Segment>(1));
  dismiss(consumer);
  sim::set("free_imported", 0);
}

TEST_F(Eviction, ByCollectWaitsForAReceiverThatHasJustDroppedItsTensor) {
  const Memory block(2 * mib);
  Child consumer = start_consumer();
  int kept = 0;
  for (std::uint32_t seed = 0; seed < 10; ++seed) {
    auto lease = std::make_shared<int>();
    const std::weak_ptr<int> alive = lease;
    send(fill(cuda::share(domain, gpu::pointer(block.get()), bytes, stream.get(), std::move(lease),
                          cuda::Owner::caches),
              seed));
    consumer.ask("take " + std::to_string(seed));
    consumer.ask("drop");
    EXPECT_TRUE(cuda::collect(domain, wait_limit));
    kept += alive.expired() ? 0 : 1;
  }
  EXPECT_EQ(kept, 0);
  dismiss(consumer);
}

}  // namespace
}  // namespace tensorlease::test
