// SPDX-License-Identifier: Apache-2.0
// Tests the order of work on streams: kernels, value waits and host functions.
#include <atomic>
#include <thread>

#include "cuda_sim/driver_test.hpp"

namespace tensorlease::test {
namespace {

using namespace std::chrono_literals;
using namespace gpu;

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

GPU_TEST(DriverStreams, ReadMemoryWhenTheirWorkRuns) {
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

GPU_TEST(DriverStreams, OnlyBlockingOnesFollowTheLegacyStream) {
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

GPU_TEST(DriverStreams, WaitForValuesThatWrap) {
  void* host = nullptr;
  CUdeviceptr cell = 0;
  CU(cuMemHostAlloc(&host, 4, CU_MEMHOSTALLOC_DEVICEMAP));
  CU(cuMemHostGetDevicePointer(&cell, host, 0));
  const std::atomic_ref value(*static_cast<std::uint32_t*>(host));
  const Stream waiter;
  value = UINT32_MAX;
  CU(cuStreamWaitValue32(waiter.get(), cell, 1, CU_STREAM_WAIT_VALUE_GEQ));
  CU(cuStreamWriteValue32(waiter.get(), cell, 9, 0));
  EXPECT_TRUE(stays_busy(waiter));
  value = 2;
  ASSERT_TRUE(becomes_idle(waiter, wait_limit));
  EXPECT_EQ(value, 9U);
}

GPU_TEST(DriverStreams, CallTheHostInOrderOnAnotherThread) {
  static std::atomic<std::thread::id> thread;
  const Stream stream;
  Gate gate(stream.get());
  const CUhostFn function = [](void*) { thread = std::this_thread::get_id(); };
  CU(cuLaunchHostFunc(stream.get(), function, nullptr));
  EXPECT_TRUE(stays_busy(stream));
  EXPECT_EQ(thread, std::thread::id());
  gate.open();
  stream.synchronize();
  EXPECT_NE(thread, std::thread::id());
  EXPECT_NE(thread, std::this_thread::get_id());
}

GPU_TEST(SimulatedStreams, MayMissTheHostsStores) {
  const SharedPages pages;
  const Stream waiter;
  const CUdeviceptr cell = pages.pin();
  const std::atomic_ref value(*reinterpret_cast<std::uint32_t*>(pages.data));
  sim::set("host_ends_waits", 0);
  CU(cuStreamWaitValue32(waiter.get(), cell, 3, 0));
  EXPECT_TRUE(stays_busy(waiter));
  value = 3;
  EXPECT_TRUE(stays_busy(waiter));
  CU(cuStreamWriteValue32(nullptr, cell, 3, 0));
  waiter.synchronize();
}

GPU_TEST(SimulatedStreams, RefuseCallsFromHostFunctionsAndSkipThemAfterAFault) {
  static CUresult nested = CUDA_SUCCESS;
  static std::atomic<int> runs = 0;
  static std::atomic<CUresult> reported = CUDA_SUCCESS;
  const CUhostFn function = [](void*) {
    nested = cuStreamQuery(nullptr);
    ++runs;
  };
  CU(cuLaunchHostFunc(nullptr, function, nullptr));
  CU(cuCtxSynchronize());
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

}  // namespace
}  // namespace tensorlease::test
