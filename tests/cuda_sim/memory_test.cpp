// SPDX-License-Identifier: Apache-2.0
// Tests device memory: plain allocations, and chunks of virtual memory.
#include "cuda_sim/driver_test.hpp"

namespace tensorlease::test {
namespace {

using namespace std::chrono_literals;
using namespace gpu;

GPU_TEST(DriverMemory, GetsANewIdAndRunsOut) {
  std::optional<Memory> memory(100);
  const std::uint64_t id = buffer_id(memory->get());
  EXPECT_EQ(buffer_id(memory->get() + 99), id);
  CU(cuMemsetD32(memory->get(), 0x0102'0304, 25));
  EXPECT_EQ(first_byte(memory->get()), 4);
  memory.emplace(100);
  EXPECT_NE(buffer_id(memory->get()), id);

  std::size_t total = 0;
  CU(cuDeviceTotalMem(&total, 0));
  EXPECT_ERROR(Memory(2 * total), std::runtime_error, "OUT_OF_MEMORY");
  EXPECT_NO_THROW(Memory(1));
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

GPU_TEST(SimulatedMemory, IsFreedOnlyAfterQueuedWork) {
  EXPECT_TRUE(lasts(30ms, [] {
    const Memory memory(1);
    delay(30ms, nullptr);
    fill(memory.get(), 1, 0, nullptr);
  }));
}

GPU_TEST(DriverVmm, HasChunksInOneReservation) {
  const Segment segment(2);
  const CUdeviceptr second = segment.get() + segment.chunk_size();
  CUdeviceptr base = 0;
  std::size_t size = 0;
  CU(cuMemGetAddressRange(&base, &size, second + 1));
  EXPECT_EQ(base, second);
  EXPECT_EQ(size, segment.chunk_size());
  EXPECT_EQ(attribute<std::size_t>(CU_POINTER_ATTRIBUTE_RANGE_SIZE, second), segment.size());

  fill(segment.get(), segment.size(), 3, nullptr);
  EXPECT_TRUE(holds_pattern(segment.get(), segment.size(), 3, nullptr));
  EXPECT_NE(cuMemUnmap(second, segment.chunk_size() / 2), CUDA_SUCCESS);
  EXPECT_GE(export_chunk(second), 0);
  EXPECT_EQ(export_chunk(Segment(1, CU_MEM_HANDLE_TYPE_NONE).get()), -1);
}

GPU_TEST(DriverVmm, LastsWhileItIsMapped) {
  Exporter child;
  const CUdeviceptr mapped = map_chunk(Descriptor(child.chunk()).get());
  grant(mapped, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  EXPECT_TRUE(holds_pattern(mapped, block, 1, nullptr));
  child.kill();
  EXPECT_TRUE(holds_pattern(mapped, block, 1, nullptr));
}

GPU_TEST(SimulatedVmm, EnforcesItsRules) {
  const Segment segment(2);
  const CUdeviceptr second = segment.get() + block;
  CUdeviceptr base = 0;
  EXPECT_NE(buffer_id(segment.get()), buffer_id(second));
  sim::set("chunk_buffer_ids", 0);
  EXPECT_EQ(buffer_id(segment.get()), buffer_id(second));
  EXPECT_EQ(cuMemUnmap(second, mib), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemAddressReserve(&base, mib, 0, 0, 0), CUDA_ERROR_INVALID_VALUE);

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

GPU_TEST(SimulatedVmm, CanHaveFabricHandlesOnly) {
  EXPECT_ERROR(Segment(1, CU_MEM_HANDLE_TYPE_FABRIC), std::runtime_error, "NOT_PERMITTED");
  sim::set("fabric");
  EXPECT_EQ(export_chunk(Segment(1, CU_MEM_HANDLE_TYPE_FABRIC).get()), -1);
}

GPU_TEST(SimulatedVmm, CanBeCoarserOrMissing) {
  sim::set("granularity_kib", 4096);
  EXPECT_EQ(Segment(1).size(), 4 * mib);
  sim::set("vmm", 0);
  EXPECT_ERROR(Segment(1), std::runtime_error, "NOT_SUPPORTED");
}

}  // namespace
}  // namespace tensorlease::test
