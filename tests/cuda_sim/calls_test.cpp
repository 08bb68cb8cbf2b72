// SPDX-License-Identifier: Apache-2.0
// Tests how calls are found by name and version, and how the simulation counts and delays them.
#include <array>

#include "cuda_sim/driver_test.hpp"

namespace tensorlease::test {
namespace {

using namespace std::chrono_literals;
using namespace gpu;

void* find(const char* name, int version) {
  void* function = &version;
  CU(cuGetProcAddress(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr));
  return function;
}

GPU_TEST(DriverSymbols, AreFoundByVersion) {
  CUdeviceptr address = 0;
  CU(reinterpret_cast<decltype(&cuMemAlloc)>(find("cuMemAlloc", 3020))(&address, 1));
  CU(cuMemFree(address));
  EXPECT_NE(find("cuMemAlloc", 2000), find("cuMemAlloc", 3020));
  EXPECT_EQ(find("cuCtxRecordEvent", 12040), nullptr);
  EXPECT_EQ(find("cuNothing", 12000), nullptr);
}

TEST(SimulatedSymbols, HonourVersions) {
  EXPECT_EQ(find("cuMemAlloc", 3020), reinterpret_cast<void*>(cuMemAlloc));
  EXPECT_EQ(find("cuCtxSynchronize", 2000), reinterpret_cast<void*>(cuCtxSynchronize));
  EXPECT_EQ(find("cuCtxSynchronize", 13000), ::dlsym(RTLD_DEFAULT, "cuCtxSynchronize_v2"));
  EXPECT_ERROR(find("cuInit", 13010), std::runtime_error, "INVALID_VALUE");
  for (void* obsolete : {find("cuMemAlloc", 2000), ::dlsym(RTLD_DEFAULT, "cuMemAlloc")}) {
    expect_death("obsolete variant of cuMemAlloc", reinterpret_cast<void (*)()>(obsolete));
  }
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

GPU_TEST(SimulatedCalls, CanStallAValueWriteOrPauseTheDevice) {
  const Stream stream;
  const Memory memory(4);
  sim::set("stall_write_ms", 31);
  EXPECT_TRUE(lasts(30ms, [&] { CU(cuStreamWriteValue32(stream.get(), memory.get(), 1, 0)); }));
  sim::pause();
  delay(0ms, stream.get());
  EXPECT_TRUE(stays_busy(stream));
  sim::resume();
  EXPECT_TRUE(becomes_idle(stream, wait_limit));
}

}  // namespace
}  // namespace tensorlease::test
