// SPDX-License-Identifier: Apache-2.0
// Shows that the simulated driver catches each kind of mistake, and that each switch has an effect.
#include <sys/mman.h>
#include <sys/resource.h>

#include <array>
#include <atomic>
#include <thread>

#include "support/gpu/sharing.hpp"
#include "support/gpu/testing.hpp"

namespace tensorlease::test {
namespace {

using namespace std::chrono_literals;
using namespace gpu;

// The body gets a process of its own, with device 0 in use, so that the runner stays able to fork.
#define GPU_TEST(suite, name) \
  void body_##suite##name();  \
  TEST(suite, name) {         \
    Child::fork([](Parent&) { \
      use_device();           \
      body_##suite##name();   \
    }).join();                \
  }                           \
  void body_##suite##name()

void expect_death(const char* words, const std::function<void()>& body) {
  EXPECT_DEATH((set_limit(RLIMIT_CORE, 0), use_device(), body()), words);
}

template <typename T>
T attribute(CUpointer_attribute which, CUdeviceptr address) {
  T value{};
  CU(cuPointerGetAttribute(&value, which, address));
  return value;
}

bool stays_busy(const Stream& stream) { return !becomes_idle(stream, 20ms); }

GPU_TEST(GpuKernels, AgreeWithTheHost) {
  const Stream stream;
  constexpr std::size_t size = 300'001;
  const Memory memory(size);
  fill(memory.get(), size, 7, stream.get());
  std::vector<std::uint8_t> expected(size);
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < size; ++i) total += expected[i] = pattern(7, i);
  EXPECT_TRUE(download(memory.get(), size, stream.get()) == expected);
  EXPECT_EQ(sum(memory.get(), size, stream.get()), total);

  const Checker checker;
  CU(cuMemsetD8Async(memory.get() + size - 1, expected.back() ^ 1, 1, stream.get()));
  checker.check(memory.get(), size, 7, stream.get());
  EXPECT_EQ(checker.wrong_bytes(stream.get()), 1U);
  EXPECT_TRUE(holds_pattern(memory.get(), size - 1, 7, stream.get()));
  EXPECT_FALSE(holds_pattern(memory.get(), size - 1, 8, stream.get()));

  EXPECT_TRUE(lasts(50ms, [&] {
    delay(51ms, stream.get());
    stream.synchronize();
  }));
  Gate gate(stream.get());
  EXPECT_TRUE(stays_busy(stream));
  gate.open();
  EXPECT_TRUE(becomes_idle(stream, wait_limit));
}

TEST(SimulatedMemory, IsOutOfTheHostsReach) {
  expect_death("", [] {
    const Memory memory(1);
    *static_cast<volatile char*>(pointer(memory.get())) = 1;
  });
}

GPU_TEST(SimulatedMemory, IsPoisonedAndReusedUnderANewId) {
  const Memory neighbour(100);
  std::optional<Memory> memory(100);
  const CUdeviceptr address = memory->get();
  const std::uint64_t id = buffer_id(address);
  EXPECT_EQ(address / block, neighbour.get() / block);
  EXPECT_EQ(first_byte(address), sim::poison);
  CU(cuMemsetD32(address, 0x0102'0304, 25));
  EXPECT_EQ(first_byte(address), 4);

  memory.emplace(100);
  EXPECT_EQ(memory->get(), address);
  EXPECT_NE(buffer_id(address), id);
  EXPECT_EQ(first_byte(address), sim::poison);
  sim::set("memory_mib", 8);
  EXPECT_ERROR(Memory(6 * mib), std::runtime_error, "OUT_OF_MEMORY");
}

TEST(SimulatedMemory, CannotBeTakenFromQueuedWork) {
  const auto use = [](CUdeviceptr address) {
    sim::set("blocking_free", 0);
    sim::pause();
    fill(address, 1, 0, nullptr);
    return address;
  };
  expect_death("cuMemFree of .* queued work", [&] { use(Memory(1).get()); });
  expect_death("cuMemUnmap of .* queued work", [&] { use(Segment(1).get()); });
  expect_death("cuIpcCloseMemHandle of .* queued work", [&] {
    Exporter child;
    cuIpcCloseMemHandle(use(open_memory(child.ask("handle"))));
  });
  expect_death("cuMemHostUnregister of .* queued work", [&] {
    const SharedPages pages;
    const Memory memory(block);
    CU(cuMemHostRegister(pages.data, block, 0));
    sim::set("blocking_free", 0);
    sim::pause();
    CU(cuMemcpyHtoDAsync(memory.get(), pages.data, block, nullptr));
    cuMemHostUnregister(pages.data);
  });
}

GPU_TEST(SimulatedMemory, FreeingCanBlockInstead) {
  sim::set("blocking_free");
  EXPECT_TRUE(lasts(30ms, [] {
    const Memory memory(1);
    delay(30ms, nullptr);
    fill(memory.get(), 1, 0, nullptr);
  }));
}

GPU_TEST(SimulatedStreams, ReadMemoryWhenTheirWorkRuns) {
  const Stream slow;
  const Stream fast;
  const Memory memory(64);
  const Checker checker;
  Gate gate(slow.get());
  checker.check(memory.get(), 64, 5, slow.get());
  fill(memory.get(), 64, 5, fast.get());
  fast.synchronize();
  EXPECT_TRUE(stays_busy(slow));
  gate.open();
  EXPECT_EQ(checker.wrong_bytes(slow.get()), 0U);
}

GPU_TEST(SimulatedStreams, OnlyBlockingOnesFollowTheLegacyStream) {
  const Stream blocking(CU_STREAM_DEFAULT);
  const Stream non_blocking;
  Gate gate(nullptr);
  for (CUstream stream : {blocking.get(), non_blocking.get(), CU_STREAM_PER_THREAD})
    delay(0ms, stream);
  non_blocking.synchronize();
  EXPECT_TRUE(stays_busy(blocking));
  EXPECT_EQ(cuStreamQuery(CU_STREAM_PER_THREAD), CUDA_ERROR_NOT_READY);
  gate.open();
  blocking.synchronize();
}

GPU_TEST(SimulatedStreams, WaitForValuesThatWrap) {
  const SharedPages pages;
  const Stream waiter;
  const CUdeviceptr cell = pages.pin();
  const std::atomic_ref value(*reinterpret_cast<std::uint32_t*>(pages.data));
  value = UINT32_MAX;
  CU(cuStreamWaitValue32(waiter.get(), cell, 1, 0));
  EXPECT_TRUE(stays_busy(waiter));
  value = 2;
  waiter.synchronize();

  sim::set("host_ends_waits", 0);
  CU(cuStreamWaitValue32(waiter.get(), cell, 3, 0));
  EXPECT_TRUE(stays_busy(waiter));
  value = 3;
  EXPECT_TRUE(stays_busy(waiter));
  CU(cuStreamWriteValue32(nullptr, cell, 3, 0));
  waiter.synchronize();
}

GPU_TEST(SimulatedStreams, CallTheHostOnAnotherThreadUntilAFault) {
  static std::thread::id thread;
  static CUresult nested = CUDA_SUCCESS;
  static std::atomic<int> runs = 0;
  static std::atomic<CUresult> reported = CUDA_SUCCESS;
  const CUhostFn function = [](void*) {
    thread = std::this_thread::get_id();
    nested = cuStreamQuery(nullptr);
    ++runs;
  };
  CU(cuLaunchHostFunc(nullptr, function, nullptr));
  CU(cuCtxSynchronize());
  EXPECT_NE(thread, std::this_thread::get_id());
  EXPECT_EQ(nested, CUDA_ERROR_NOT_PERMITTED);

  Gate gate(nullptr);
  fill(8, 1, 0, nullptr);
  CU(cuLaunchHostFunc(nullptr, function, nullptr));
  CU(cuStreamAddCallback(
      nullptr, [](CUstream, CUresult status, void*) { reported = status; }, nullptr, 0));
  gate.open();
  EXPECT_TRUE(eventually([] { return reported == CUDA_ERROR_ILLEGAL_ADDRESS; }));
  EXPECT_EQ(runs, 1);
  EXPECT_ERROR(Memory(1), std::runtime_error, "ILLEGAL_ADDRESS");
}

GPU_TEST(SimulatedHandles, NameTheBaseAndAreCountedWhenOpen) {
  Exporter child;
  const std::string handle = child.ask("handle");
  const CUdeviceptr address = open_memory(handle);
  EXPECT_NE(address, from_bytes<CUdeviceptr>(child.ask("address")));
  EXPECT_EQ(open_memory(handle), address);
  CU(cuIpcCloseMemHandle(address));
  EXPECT_TRUE(holds_pattern(address, block, 1, nullptr));
  sim::set("second_open", 0);
  EXPECT_EQ(try_open(handle), CUDA_ERROR_ALREADY_MAPPED);
  CU(cuIpcCloseMemHandle(address));
  EXPECT_EQ(sim::live("imports"), 0);

  child.ask("reallocate");
  EXPECT_EQ(try_open(handle), CUDA_ERROR_INVALID_HANDLE);
  const Memory own(block);
  EXPECT_EQ(handle_of(own.get() + 100), handle_of(own.get()));
  EXPECT_EQ(try_open(handle_of(own.get())), CUDA_ERROR_INVALID_CONTEXT);
}

TEST(SimulatedHandles, CannotBeFreedWhileOpen) {
  expect_death("freed while process [0-9]+ has it open", [] {
    const Memory memory(1);
    auto child = Child::exec(
        [](Parent& parent) {
          use_device();
          open_memory(parent.arg(0));
          parent.post_and_linger();
        },
        {handle_of(memory.get())});
    child.await();
    cuMemFree(memory.get());
  });
}

GPU_TEST(SimulatedHandles, CollideWithAStaleImport) {
  Exporter child;
  const CUdeviceptr stale = open_memory(child.ask("handle"));
  child.tell({"set free_imported", "reallocate"});
  EXPECT_EQ(first_byte(stale), sim::poison);
  EXPECT_EQ(try_open(child.ask("handle")), CUDA_ERROR_ALREADY_MAPPED);
  sim::set("stale_overlap", 0);
  EXPECT_NE(open_memory(child.ask("handle")), stale);
}

GPU_TEST(SimulatedHandles, AreRefusedForOtherMemory) {
  Exporter child;
  const Segment segment(1);
  const CUdeviceptr imported = open_memory(child.ask("handle"));
  CUdeviceptr managed = 0;
  CUdeviceptr pooled = 0;
  void* host = nullptr;
  CU(cuMemAllocManaged(&managed, 8, CU_MEM_ATTACH_GLOBAL));
  CU(cuMemAllocAsync(&pooled, 8, nullptr));
  CU(cuMemAllocHost(&host, 8));
  for (const CUdeviceptr address : {segment.get(), imported, managed, pooled, address(host)}) {
    EXPECT_EQ(attribute<int>(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, address), 0);
    EXPECT_ERROR(handle_of(address), std::runtime_error, "INVALID_VALUE");
  }
  sim::set("export_any");
  EXPECT_EQ(try_open(handle_of(imported)), CUDA_ERROR_INVALID_VALUE);
}

GPU_TEST(SimulatedVmm, EnforcesItsRules) {
  const Segment segment(2);
  const CUdeviceptr second = segment.get() + block;
  CUdeviceptr base = 0;
  CU(cuMemGetAddressRange(&base, nullptr, second + 1));
  EXPECT_EQ(base, second);
  EXPECT_EQ(attribute<std::size_t>(CU_POINTER_ATTRIBUTE_RANGE_SIZE, second), 2 * block);
  EXPECT_NE(buffer_id(segment.get()), buffer_id(second));
  sim::set("chunk_buffer_ids", 0);
  EXPECT_EQ(buffer_id(segment.get()), buffer_id(second));
  EXPECT_EQ(cuMemUnmap(second, mib), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemAddressReserve(&base, mib, 0, 0, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(export_chunk(Segment(1, CU_MEM_HANDLE_TYPE_NONE).get()), -1);

  CU(cuMemsetD8(second - 1, 9, 2));
  const CUdeviceptr mapped = map_chunk(export_chunk(second));
  EXPECT_ERROR(first_byte(mapped), std::runtime_error, "INVALID_VALUE");
  grant(mapped, CU_MEM_ACCESS_FLAGS_PROT_READ);
  EXPECT_EQ(first_byte(mapped), 9);
  EXPECT_EQ(export_chunk(mapped), -1);
  sim::set("reexport_vmm");
  EXPECT_GE(export_chunk(mapped), 0);
  fill(mapped, 1, 0, nullptr);
  EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
}

GPU_TEST(SimulatedVmm, CanBeCoarserOrMissing) {
  sim::set("granularity_kib", 4096);
  EXPECT_EQ(Segment(1).size(), 4 * mib);
  sim::set("vmm", 0);
  EXPECT_ERROR(Segment(1), std::runtime_error, "NOT_SUPPORTED");
}

GPU_TEST(SimulatedEvents, AWaitIsForTheRecordBeforeIt) {
  Exporter child;
  CUevent event = open_event(child.ask("event"));
  const Stream early;
  const Stream late;
  CU(cuStreamWaitEvent(early.get(), event, 0));
  child.tell({"close gate", "record"});
  CU(cuStreamWaitEvent(late.get(), event, 0));
  early.synchronize();
  CU(cuEventRecord(event, early.get()));
  CU(cuEventSynchronize(event));
  EXPECT_TRUE(stays_busy(late));
  child.ask("open gate");
  late.synchronize();
}

GPU_TEST(SimulatedEvents, AreCappedAndCanCoverAContext) {
  CUevent event = nullptr;
  EXPECT_EQ(cuEventCreate(&event, CU_EVENT_INTERPROCESS), CUDA_ERROR_INVALID_VALUE);
  sim::set("max_ipc_events", 1);
  CU(cuEventCreate(&event, ipc_event));
  EXPECT_EQ(cuEventCreate(&event, ipc_event), CUDA_ERROR_OUT_OF_MEMORY);

  const Stream stream;
  Gate gate(stream.get());
  CU(cuCtxRecordEvent(use_device(), event));
  EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
  gate.open();
  CU(cuEventSynchronize(event));

  CUgraph graph = nullptr;
  CU(cuStreamBeginCapture(stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_EQ(cuCtxRecordEvent(use_device(), event), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(cuStreamEndCapture(stream.get(), &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST(SimulatedEvents, CannotOutliveTheOriginal) {
  expect_death("destroyed the original", [] {
    Exporter child;
    CUevent event = open_event(child.ask("event"));
    child.ask("destroy event");
    cuEventQuery(event);
  });
}

GPU_TEST(SimulatedDeath, LeavesWhatTheSwitchesSay) {
  Exporter child;
  const std::string handle = child.ask("handle");
  const CUdeviceptr legacy = open_memory(handle);
  const int chunk = child.chunk();
  CUevent event = open_event(child.ask("event"));
  child.tell({"close gate", "write", "record"});
  child.kill();

  const CUdeviceptr vmm = map_chunk(chunk);
  grant(vmm, CU_MEM_ACCESS_FLAGS_PROT_READ);
  for (const auto& [name, address] :
       {std::pair{"legacy_survives", legacy}, {"vmm_survives", vmm}}) {
    EXPECT_TRUE(holds_pattern(address, block, 1, nullptr));
    sim::set(name, 0);
    EXPECT_EQ(first_byte(address), sim::poison);
  }
  EXPECT_EQ(try_open(handle), CUDA_ERROR_INVALID_HANDLE);
  sim::set("dead_open_error", CUDA_ERROR_MAP_FAILED);
  EXPECT_EQ(try_open(handle), CUDA_ERROR_MAP_FAILED);
  for (const auto& [mode, result] :
       {std::pair{0, CUDA_ERROR_NOT_READY}, {1, CUDA_SUCCESS}, {2, CUDA_ERROR_ILLEGAL_ADDRESS}}) {
    sim::set("dead_event", mode);
    EXPECT_EQ(cuEventQuery(event), result);
  }
}

GPU_TEST(SimulatedDeath, LetsQueuedWritesLandLate) {
  Exporter child;
  const CUdeviceptr address = open_memory(child.ask("handle"));
  child.tell({"set late_writes_ms", "close gate", "write"});
  child.kill();
  EXPECT_EQ(first_byte(address), pattern(1, 0));
  EXPECT_TRUE(lasts(50ms, [&] {
    sim::set("late_writes_ms", 51);
    EXPECT_TRUE(eventually([&] { return first_byte(address) == sim::late_byte; }));
  }));
}

GPU_TEST(SimulatedContexts, BelongToAThreadAndAProcess) {
  std::thread([] { EXPECT_ERROR(Memory(1), std::runtime_error, "INVALID_CONTEXT"); }).join();
  Child::fork([](Parent&) { EXPECT_EQ(cuInit(0), CUDA_ERROR_NOT_INITIALIZED); }).join();

  const Stream stream;
  const Memory memory(1);
  CUevent event = nullptr;
  use_device(1);
  CU(cuEventCreate(&event, 0));
  EXPECT_EQ(cuEventRecord(event, stream.get()), CUDA_ERROR_INVALID_HANDLE);
  fill(memory.get(), 1, 0, nullptr);
  EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
}

GPU_TEST(SimulatedDevices, FollowTheEnvironment) {
  Exporter child;
  CUuuid second;
  CU(cuDeviceGetUuid(&second, 1));
  for (const char* visible : {"1", "GPU-2222"}) {
    set_environment("CUDA_VISIBLE_DEVICES", visible);
    set_environment("CUDA_SIM", "peer_access=0,driver_version=12000");
    Child::exec(
        [](Parent& parent) {
          int count = 0;
          CUuuid uuid;
          EXPECT_EQ(cuDeviceGetCount(&count), CUDA_ERROR_NOT_INITIALIZED);
          use_device();
          CU(cuDeviceGetCount(&count));
          CU(cuDeviceGetUuid(&uuid, 0));
          EXPECT_EQ(count, 1);
          EXPECT_EQ(bytes_of(uuid), parent.arg(0));
          EXPECT_ERROR(map_chunk(std::stoi(parent.arg(2))), std::runtime_error, "INVALID_DEVICE");
          EXPECT_EQ(try_open(parent.arg(1)), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
          sim::set("peer_access");
          EXPECT_TRUE(holds_pattern(open_memory(parent.arg(1)), block, 1, nullptr));
        },
        {bytes_of(second), child.ask("handle"), std::to_string(child.chunk())})
        .join();
  }
}

TEST(SimulatedSymbols, HonourVersions) {
  const auto find = [](const char* name, int version) {
    void* function = &version;
    CU(cuGetProcAddress(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr));
    return function;
  };
  EXPECT_EQ(find("cuMemAlloc", 3020), reinterpret_cast<void*>(cuMemAlloc));
  EXPECT_EQ(find("cuCtxSynchronize", 2000), reinterpret_cast<void*>(cuCtxSynchronize));
  EXPECT_EQ(find("cuCtxSynchronize", 13000), ::dlsym(RTLD_DEFAULT, "cuCtxSynchronize_v2"));
  EXPECT_EQ(find("cuCtxRecordEvent", 12040), nullptr);
  EXPECT_EQ(find("cuNothing", 12000), nullptr);
  EXPECT_ERROR(find("cuInit", 13010), std::runtime_error, "INVALID_VALUE");
  for (void* obsolete : {find("cuMemAlloc", 2000), ::dlsym(RTLD_DEFAULT, "cuMemAlloc")}) {
    expect_death("obsolete variant of cuMemAlloc", reinterpret_cast<void (*)()>(obsolete));
  }
}

GPU_TEST(SimulatedRegistration, ChecksOverlapAndProtection) {
  const SharedPages pages;
  EXPECT_EQ(cuMemHostRegister(pages.data, 0, 0), CUDA_ERROR_INVALID_VALUE);
  CU(cuMemHostRegister(pages.data + mib, mib, 0));
  EXPECT_EQ(cuMemHostRegister(pages.data, block, 0), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  EXPECT_EQ(cuMemHostUnregister(pages.data), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  checked(::mprotect(pages.data, mib, PROT_READ), "mprotect");
  EXPECT_EQ(cuMemHostRegister(pages.data, mib, 0), CUDA_ERROR_INVALID_VALUE);
  CU(cuMemHostRegister(pages.data, mib, CU_MEMHOSTREGISTER_READ_ONLY));
  CU(cuMemHostUnregister(pages.data));
  sim::set("register_shared", 0);
  EXPECT_EQ(cuMemHostRegister(pages.data, mib, CU_MEMHOSTREGISTER_READ_ONLY),
            CUDA_ERROR_INVALID_VALUE);
  sim::set("read_only_register", 0);
  EXPECT_EQ(cuMemHostRegister(pages.data, mib, CU_MEMHOSTREGISTER_READ_ONLY),
            CUDA_ERROR_NOT_SUPPORTED);
}

TEST(SimulatedRegistration, NoticesReplacedPages) {
  const auto upload_after = [](void (*change)(const SharedPages&)) {
    const SharedPages pages;
    CU(cuMemHostRegister(pages.data, block, 0));
    change(pages);
    CU(cuMemcpyHtoD(Memory(1).get(), pages.data, 1));
  };
  const auto punch = [](const SharedPages& pages) {
    pages.punch();
    pages.data[0] = 1;
  };
  expect_death("replaced while registered", [&] { upload_after(punch); });
  expect_death("replaced while registered", [&] {
    upload_after([](const SharedPages& pages) {
      ASSERT_EQ(::mmap(pages.data, mib, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                       pages.file.get(), mib),
                pages.data);
    });
  });
  Child::fork([&](Parent&) {
    use_device();
    upload_after([](const SharedPages& pages) { pages.data[0] = 1; });
    sim::set("replaced_pages");
    upload_after(punch);
  }).join();
}

GPU_TEST(SimulatedCalls, FailOnDemandAndAreCounted) {
  const std::int64_t calls = sim::calls("cuMemAlloc");
  const std::int64_t allocations = sim::live("allocations");
  sim::fail("cuMemAlloc", CUDA_ERROR_UNKNOWN, 1);
  const Memory first(1);
  EXPECT_ERROR(Memory(1), std::runtime_error, "UNKNOWN");
  const Memory second(1);
  EXPECT_EQ(sim::calls("cuMemAlloc"), calls + 3);
  EXPECT_EQ(sim::live("allocations"), allocations + 2);

  // An injected failure takes effect before the arguments are checked.
  for (int i = 0; const char* name = sim::call_name(i); ++i) {
    void* function = nullptr;
    CU(cuGetProcAddress(name, &function, 13000, 0, nullptr));
    sim::fail(name, CUDA_ERROR_UNKNOWN);
    using Words = std::array<std::uint64_t, 8>;
    EXPECT_EQ(reinterpret_cast<CUresult (*)(Words)>(function)({}), CUDA_ERROR_UNKNOWN) << name;
  }
  sim::stop_failing();
  sim::fail("*", CUDA_ERROR_UNKNOWN, 0, 100);
  EXPECT_ERROR(Stream(), std::runtime_error, "UNKNOWN");
  EXPECT_EQ(sim::stop_failing(), 1);
  EXPECT_NO_THROW(Stream());
}

}  // namespace
}  // namespace tensorlease::test
