// SPDX-License-Identifier: Apache-2.0
// Tests how GPU memory is shared, imported, copied and released.
#include <numeric>
#include <thread>

#include "on_gpu.hpp"

namespace tensorlease::test {
namespace {

using gpu::Memory;
using gpu::Segment;
using Sharing = OnGpu;
using SimulatedSharing = OnGpu;
using SlowSharing = OnGpu;
using MultiGpu = OnGpu;

void expect_opens(const std::string& answer, int count) {
  if (sim::active()) {
    EXPECT_EQ(answer, std::to_string(count));
  }
}

TEST_F(Sharing, GpuAndHostTensorsMixInMessagesAndTickets) {
  put(queue, {{{"gpu", pooled(1)}, {"host", filled(domain, kib, 7)}}, "payload"});
  const auto consume = [](Parent& parent) {
    const Side side(parent);
    const Message message = next(side.queue);
    cuda::use_on(message, side.stream.get());
    EXPECT_EQ(cuda::device_of(message.at("gpu")), 0);
    EXPECT_TRUE(gpu::holds_pattern(address_of(message.at("gpu")), bytes, 1, side.stream.get()));
    EXPECT_TRUE(is_filled(message.at("host"), 7));
    EXPECT_EQ(message.payload(), "payload");
    EXPECT_TRUE(side.holds(redeem(parent.arg(1)), 2));
  };
  start(consume, domain.ticket(pooled(2))).join();
}

TEST_F(Sharing, TwoDtypesInOneBlockAreOpenedOnce) {
  const auto memory = allocate<Memory>(2 * mib);
  Child consumer = start_consumer();
  send(shared(memory, 1, 4 * kib).view(float32).reshape({128, 128}));
  send(shared(memory, 2, mib).view(int64));
  consumer.ask("take 1");
  expect_opens(consumer.ask("take 2"), 1);
  consumer.ask("drop");
  send(shared(memory, 3));
  expect_opens(consumer.ask("take 3"), 1);
  dismiss(consumer);
}

TEST_F(Sharing, AKeepAliveWaitsInLimboForEveryConsumer) {
  auto memory = allocate<Memory>(2 * mib);
  const std::weak_ptr<Memory> alive = memory;
  Child first = start_consumer();
  Child second = start_consumer();
  {
    const Tensor tensor = shared(std::exchange(memory, nullptr), 1);
    send(tensor);
    send(tensor);
  }
  first.ask("take 1");
  second.ask("take 1");
  first.ask("drop");
  cuda::collect(domain);
  EXPECT_FALSE(alive.expired());
  EXPECT_EQ(domain.stats().device_limbo, (Usage{1, bytes}));
  EXPECT_EQ(domain.stats().held, Usage());
  second.ask("check 1");

  // Nobody calls collect. The simulation aborts if the block is freed while a consumer has it open.
  second.ask("drop");
  EXPECT_TRUE(eventually([&] { return alive.expired(); }));
  EXPECT_TRUE(eventually([&] { return domain.stats().device_mapped == Usage(); }));
  dismiss(first);
  dismiss(second);
}

TEST_F(Sharing, ACachingOwnerGetsItsMemoryBackWhileTheBlockIsOpen) {
  const Memory block(2 * mib);
  Child consumer = start_consumer();
  for (std::uint32_t seed = 1; seed < 4; ++seed) {
    auto lease = std::make_shared<int>();
    const std::weak_ptr<int> alive = lease;
    send(fill(cuda::share(domain, gpu::pointer(block.get()), bytes, stream.get(), std::move(lease),
                          cuda::Owner::caches),
              seed));
    expect_opens(consumer.ask("take " + std::to_string(seed)), 1);
    consumer.ask("drop");
    EXPECT_TRUE(eventually([&] { return alive.expired(); }));
  }
  EXPECT_TRUE(cuda::collect(domain, wait_limit));
  EXPECT_EQ(domain.stats().device_mapped, Usage());
  dismiss(consumer);
}

TEST_F(Sharing, AReusedAddressIsNeverAStaleMapping) {
  Child consumer = start_consumer();
  for (std::uint32_t seed = 1; seed < 4; ++seed) {
    send(shared(allocate<Memory>(2 * mib), seed));
    expect_opens(consumer.ask("take " + std::to_string(seed)), static_cast<int>(seed));
    consumer.ask("drop");
    EXPECT_TRUE(eventually(
        [&] { return cuda::collect(domain) && domain.stats().device_mapped == Usage(); }));
  }
  dismiss(consumer);
}

// The owner frees each block while the consumer has it open, as PyTorch may.
TEST_F(SimulatedSharing, ABlockFreedBehindTheCacheIsReplaced) {
  sim::set("free_imported");
  sim::set("chunk_buffer_ids", 0);
  Child consumer = start_consumer();
  const auto round = [&](auto memory, std::uint32_t seed) {  // NOLINT(performance-*): it frees it
    auto lease = std::make_shared<int>();
    const std::weak_ptr<int> alive = lease;
    send(fill(cuda::share(domain, gpu::pointer(memory->get()), bytes, stream.get(),
                          std::move(lease), cuda::Owner::caches),
              seed));
    consumer.ask("take " + std::to_string(seed));
    consumer.ask("drop");
    EXPECT_TRUE(eventually([&] { return alive.expired(); }));
    return memory->get();
  };
  const CUdeviceptr address = round(allocate<Memory>(2 * mib), 1);
  EXPECT_EQ(round(allocate<Memory>(2 * mib), 2), address);
  EXPECT_EQ(round(allocate<Segment>(1), 3), address);
  EXPECT_EQ(round(allocate<Segment>(1), 4), address);
  dismiss(consumer);
  sim::set("free_imported", 0);
  sim::set("chunk_buffer_ids", 1);
}

TEST_F(Sharing, ForeignVmmAllocationsTravelAsDescriptors) {
  const auto segment = allocate<Segment>(20);
  const std::size_t step = segment->chunk_size();
  Child consumer = start_consumer();
  const Tensor whole =
      cuda::share(domain, gpu::pointer(segment->get() + 512), 19 * step, stream.get(), segment);
  const auto last = static_cast<std::int64_t>(18 * step);
  send(fill(whole.slice(0, last - 1024, last + 1024), 1));
  send(shared(segment, 2, step - 256, 10 * step));
  consumer.ask("take 1");
  expect_opens(consumer.ask("take 2"), 1);
  dismiss(consumer);
}

TEST_F(Sharing, VmmAllocationsReachAMemberOfADomainThatIsNamedByAPath) {
  const ScratchFolder folder;
  const auto produce = [](Parent& parent) {
    {
      const Side side(parent);
      side.send(side.shared(allocate<Segment>(1), 1));
      parent.ask();
    }
    parent.await();
  };
  const auto consume = [](Parent& parent) {
    const Side side(parent);
    EXPECT_TRUE(side.holds(side.receive(), 1));
  };
  Child producer = Child::exec(produce, {folder.path() + "/domain"});
  producer.await();
  Child::exec(consume, {folder.path() + "/domain"}).join();
  producer.post();
  EXPECT_TRUE(eventually([&] { return entry_count(folder.path()) == 0; }));
  dismiss(producer);
}

TEST_F(Sharing, MemoryThatCannotBeExportedSaysWhyAndCanBeCopied) {
  const auto share = [&](CUdeviceptr address, std::size_t size = kib) {
    return cuda::share(domain, gpu::pointer(address), size, stream.get(), nullptr);
  };
  CUdeviceptr managed = 0;
  CUdeviceptr ordered = 0;
  CU(cuMemAllocManaged(&managed, kib, CU_MEM_ATTACH_GLOBAL));
  CU(cuMemAllocAsync(&ordered, kib, stream.get()));
  const Segment closed(1, CU_MEM_HANDLE_TYPE_NONE);
  const Memory small(2 * mib);
  const std::vector<char> host(kib);
  EXPECT_ERROR(share(managed), NotExportable, "managed", "cuda::copy");
  EXPECT_ERROR(share(ordered), NotExportable, "stream-ordered", "cuda::copy");
  EXPECT_ERROR(share(closed.get()), NotExportable, "descriptor", "cuda::copy");
  EXPECT_ERROR(share(gpu::address(host.data())), NotExportable, "not device memory");
  EXPECT_ERROR(share(small.get() + mib, 2 * mib), InvalidArgument, "ends after 1048576");
  EXPECT_ERROR(share(0), InvalidArgument, "null");

  gpu::fill(ordered, kib, 3, stream.get());
  EXPECT_TRUE(holds(cuda::copy(domain, gpu::pointer(ordered), kib, 0, stream.get()), 3));
  CU(cuMemFree(managed));
  CU(cuMemFree(ordered));
}

TEST_F(Sharing, BadArgumentsAreNamed) {
  const Tensor host = filled(domain, kib, 1);
  EXPECT_ERROR(cuda::empty(domain, {4}, float32, 99), DeviceError, "no device 99");
  EXPECT_ERROR(cuda::empty(domain, {-1}, float32), InvalidArgument, "-1");
  EXPECT_ERROR(cuda::empty(domain, {std::int64_t{1} << 44}, uint8), OutOfMemory, "device 0");
  EXPECT_ERROR(cuda::use_on(host, nullptr), InvalidArgument, "on the host");
  EXPECT_ERROR(cuda::use_on(Tensor(), nullptr), InvalidArgument, "null");
  EXPECT_ERROR(cuda::pin(pooled(1)), InvalidArgument, "on a GPU");
  EXPECT_ERROR(domain.copy(pooled(1)), InvalidArgument, "cuda::to_host");
}

TEST_F(Sharing, SendingToYourselfAndForwardingCopyNothing) {
  Tensor tensor = shared(allocate<Memory>(2 * mib), 1);
  const CUdeviceptr address = address_of(tensor);
  send(std::exchange(tensor, {}));
  tensor = receive();
  EXPECT_TRUE(holds(tensor, 1));
  EXPECT_EQ(address_of(tensor), address);

  // The child gets the storage back from its bare address, as a framework's wrapper would.
  send(tensor);
  start([](Parent& parent) {
    const Side side(parent);
    const Tensor received = side.receive();
    char* data = static_cast<char*>(cuda::use_on(received, side.stream.get()));
    const Tensor part = cuda::share(side.domain, data + 512, kib, side.stream.get(), nullptr);
    EXPECT_EQ(part.storage(), received.storage());
    side.send(side.fill(part, 2));
    EXPECT_TRUE(cuda::wait(part, wait_limit));
  }).join();
  const Tensor part = receive();
  EXPECT_TRUE(holds(part, 2));
  EXPECT_EQ(address_of(part), address + 512);
}

TEST_F(SimulatedSharing, ForwardingMakesNoDriverCall) {
  send(pooled(1));
  start([](Parent& parent) {
    const Queue tensors = Domain::open(parent.arg(0)).queue("tensors");
    put(tensors, next(tensors));
    EXPECT_EQ(sim::calls(), 0);
  }).join();
  EXPECT_TRUE(holds(receive(), 1));
}

TEST_F(Sharing, ThePoolRecyclesAndMergesWhatIsDropped) {
  const CUdeviceptr first = address_of(pooled(1));
  {
    std::vector<Tensor> tensors(20);
    for (std::uint32_t seed = 0; seed < 20; ++seed) tensors[seed] = pooled(seed, 1000 + seed * 777);
    for (std::uint32_t seed = 0; seed < 20; ++seed) EXPECT_TRUE(holds(tensors[seed], seed));
  }
  stream.synchronize();
  const Usage mapped = domain.stats().device_mapped;
  EXPECT_EQ(mapped.storages, 1U);
  EXPECT_TRUE(eventually([&] { return domain.stats().device_held == Usage(); }));
  EXPECT_EQ(address_of(cuda::empty(domain, {static_cast<std::int64_t>(mapped.bytes)}, uint8)),
            first);
  EXPECT_TRUE(cuda::collect(domain, wait_limit));
  EXPECT_EQ(domain.stats().device_mapped, Usage());
}

TEST_F(SimulatedSharing, AFailedAllocationCollectsLimboAndThenNamesTheHolders) {
  constexpr std::int64_t large = 3 * gib;
  auto memory = allocate<Memory>(large);
  Child consumer = start_consumer();
  send(shared(std::exchange(memory, nullptr), 1));
  consumer.ask("take 1");
  EXPECT_ERROR(cuda::empty(domain, {large}, uint8), OutOfMemory, "3.0 GiB", "device 0",
               "pid " + std::to_string(consumer.pid()));
  consumer.ask("drop");
  EXPECT_TRUE(eventually([&] { return domain.stats().device_held == Usage(); }));
  EXPECT_NO_THROW(static_cast<void>(cuda::empty(domain, {large}, uint8)));
  dismiss(consumer);
}

TEST_F(SimulatedSharing, WithoutVmmThePoolSharesByHandle) {
  Child producer = start([](Parent& parent) {
    sim::set("vmm", 0);
    const Side side(parent);
    EXPECT_FALSE(cuda::driver_info().devices.at(0).pool_outlives_producer);
    side.send(side.pooled(1));
    parent.await();
    EXPECT_TRUE(eventually([&] {
      return cuda::collect(side.domain) && side.domain.stats().device_mapped == Usage();
    }));
    EXPECT_EQ(sim::calls("cuMemFree"), 1);
  });
  EXPECT_TRUE(holds(receive(), 1));
  producer.post();
  producer.join();
}

TEST_F(SimulatedSharing, IdleImportsAreBounded) {
  static constexpr int blocks = 300;
  Child consumer = start([](Parent& parent) {
    const Side side(parent);
    for (int i = 0; i < blocks; ++i) {
      cuda::use_on(side.receive(), side.stream.get());
      side.stream.synchronize();
    }
    EXPECT_EQ(sim::calls("cuIpcOpenMemHandle"), blocks);
    EXPECT_LE(sim::live("imports"), 256);
    EXPECT_GE(sim::live("imports"), 128);
  });
  std::vector<Tensor> kept;
  for (int i = 0; i < blocks; ++i)
    send(kept.emplace_back(shared(allocate<Memory>(kib), 1, 0, kib)));
  consumer.join();
}

TEST_F(Sharing, UploadsComeStraightFromSharedMemoryAndHoldTheirSource) {
  Tensor source = domain.empty({3 * mib / 4}, int32);
  std::iota(source.data<int>(), source.data<int>() + source.numel(), 0);
  EXPECT_EQ(*static_cast<int*>(cuda::pin(source.slice(0, 5, 9), 0, stream.get())), 5);
  warm_up();
  const std::int64_t registered = sim::active() ? sim::calls("cuMemHostRegister") : 0;

  gpu::Gate gate(stream.get());
  const Tensor uploaded =
      cuda::copy(domain, source.slice(0, 1, source.numel(), 2), 0, stream.get());
  if (sim::active()) {
    EXPECT_EQ(sim::calls("cuMemHostRegister"), registered);
  }
  // A staged copy would have read the source by now.
  source.data<int>()[3] = -3;
  source = {};
  EXPECT_TRUE(stays([&] { return domain.stats().held.storages == 1; }));
  gate.open();
  const Tensor back =
      cuda::to_host(domain, cuda::copy(domain, uploaded, 0, stream.get()), stream.get());
  EXPECT_EQ(back.strides(), Dims({2}));
  EXPECT_EQ(*back.select(0, 1).data<int>(), -3);
  EXPECT_EQ(*back.select(0, back.numel() - 1).data<int>(), 3 * mib / 4 - 1);
}

TEST_F(SimulatedSharing, DownloadsGoStraightToSharedMemory) {
  const Tensor tensor = pooled(1, 4 * mib);
  const std::int64_t registered = sim::calls("cuMemHostRegister");
  for (int round = 0; round < 3; ++round) {
    const Tensor on_host = cuda::to_host(domain, tensor, stream.get());
    EXPECT_EQ(on_host.data<std::uint8_t>()[4 * mib - 1], gpu::pattern(1, 4 * mib - 1));
  }
  EXPECT_EQ(sim::calls("cuMemHostRegister"), registered + 1);
}

TEST_F(Sharing, PinnedChunksAreNotGivenBackUntilTheyAreUnpinned) {
  static_cast<void>(filled(domain, 8 * mib, 1));
  if (domain.trim() == 0) GTEST_SKIP() << "this kernel cannot give pages back";
  static_cast<void>(cuda::pin(filled(domain, 8 * mib, 1), 0, stream.get()));
  EXPECT_TRUE(eventually([&] { return domain.stats().held == Usage(); }));
  start([](Parent& parent) { EXPECT_EQ(Domain::open(parent.arg(0)).trim(), 0U); }).join();
  EXPECT_GE(domain.trim(), 8 * mib);
}

TEST_F(Sharing, ThreadsWithNoContextShareOneRuntime) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (std::uint32_t seed = 0; seed < 4; ++seed) {
    threads.emplace_back([this, seed] {
      for (int i = 0; i < 50; ++i) {
        std::vector<std::uint8_t> values(kib, static_cast<std::uint8_t>(seed));
        send(cuda::copy(domain, domain.copy(values.data(), {kib}, uint8)));
        const Tensor back = cuda::to_host(domain, receive());
        EXPECT_TRUE(is_filled(back, *back.data<std::uint8_t>() % 4));
      }
      CUcontext current = nullptr;
      CU(cuCtxGetCurrent(&current));
      EXPECT_EQ(current, nullptr);
    });
  }
}

TEST_F(SlowSharing, AMillionTensorsLeaveNothingGrowing) {
  // The sanitizers slow the simulation tenfold.
  constexpr int messages = sanitized ? 1'000 : 100'000;
  constexpr int per_message = 10;
  static const auto measure = [](const Side& side) {
    const Stats stats = side.domain.stats();
    std::vector<std::int64_t> sizes{static_cast<std::int64_t>(descriptor_count()),
                                    static_cast<std::int64_t>(stats.device_mapped.storages)};
    for (const char* kind : {"events", "imported_events", "imports", "mappings"}) {
      if (sim::active()) sizes.push_back(sim::live(kind));
    }
    // The queue holds 640 tensors, and each stream is at most 100 messages behind.
    EXPECT_LT(stats.device_held.storages, 5000U);
    EXPECT_LT(stats.registry_bytes, 4 * mib);
    return sizes;
  };
  static const auto run = [](const Side& side, const std::function<void()>& step) {
    std::vector<std::int64_t> early;
    for (int i = 1; i <= messages; ++i) {
      step();
      if (i % 100 == 0) side.stream.synchronize();
      if (i == messages / 10) early = measure(side);
      if (i == messages - 100) {
        EXPECT_EQ(measure(side), early);
      }
    }
  };
  Child consumer = start([](Parent& parent) {
    const Side side(parent);
    run(side, [&] { cuda::use_on(next(side.queue), side.stream.get()); });
  });
  const auto memory = allocate<Memory>(2 * mib);
  run(*this, [&] {
    Message message;
    for (int i = 0; i < per_message; ++i) {
      message.add(
          std::to_string(i),
          i % 2 == 0 ? cuda::empty(domain, {64}, float32, 0, stream.get())
                     : cuda::share(domain, gpu::pointer(memory->get()), 256, stream.get(), memory));
    }
    put(queue, message);
  });
  consumer.join();
  EXPECT_TRUE(eventually([&] { return cuda::collect(domain) && memory.use_count() == 1; }));
  EXPECT_EQ(domain.stats().device_limbo, Usage());
}

TEST_F(MultiGpu, APinnedTensorIsHeldForADeviceThatIsFirstUsedLater) {
  start([](Parent& parent) {
    const Side side(parent);
    Tensor source = filled(side.domain, bytes, 7);
    const void* pinned = cuda::pin(source, 0);
    cuda::hold_for_all_streams(source);
    gpu::use_device(1);
    const gpu::Stream upload;
    const Memory target(bytes);
    gpu::Gate gate(upload.get());
    CU(cuMemcpyHtoDAsync(target.get(), pinned, bytes, upload.get()));
    source = {};
    EXPECT_TRUE(stays([&] { return side.domain.stats().held.storages == 1; }));
    gate.open();
    EXPECT_TRUE(eventually([&] { return side.domain.stats().held == Usage(); }));
  }).join();
}

TEST_F(MultiGpu, DevicesAreMatchedByUuid) {
  const std::string uuid = cuda::driver_info().devices.at(1).uuid;
  const Side second(domain.name(), 1);
  Child consumer = start_consumer(uuid);
  second.send(second.pooled(1));
  consumer.ask("take 1");
  dismiss(consumer);

  second.send(second.pooled(2));
  const auto blind = [](Parent& parent) {
    set_environment("CUDA_VISIBLE_DEVICES", parent.arg(1));
    const Side side(parent);
    const Tensor tensor = side.receive();
    EXPECT_ERROR(tensor.data(), DeviceError, "GPU-", "not visible", "CUDA_VISIBLE_DEVICES");
    side.send(tensor);
  };
  start(blind, cuda::driver_info().devices.at(0).uuid).join();
  const Tensor back = receive();
  EXPECT_EQ(cuda::device_of(back), 1);
  EXPECT_TRUE(second.holds(back, 2));
}

}  // namespace
}  // namespace tensorlease::test
