// SPDX-License-Identifier: Apache-2.0
// Tests the legacy handles by which processes share an allocation.
#include "cuda_sim/driver_test.hpp"

namespace tensorlease::test {
namespace {

using namespace gpu;

GPU_TEST(DriverHandles, AreCountedWhenOpenAndOnlyForPlainMemory) {
  Exporter child;
  const std::string handle = child.ask("handle");
  const CUdeviceptr address = open_memory(handle);
  EXPECT_EQ(open_memory(handle), address);
  CU(cuIpcCloseMemHandle(address));
  EXPECT_TRUE(holds_pattern(address, block, 1, nullptr));
  child.tell({"write", "record"});
  CU(cuEventSynchronize(open_event(child.ask("event"))));
  EXPECT_TRUE(holds_pattern(address, block, 2, nullptr));
  CU(cuIpcCloseMemHandle(address));

  constexpr auto is_capable = CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
  const Memory own(block);
  EXPECT_NE(attribute<int>(is_capable, own.get()), 0);
  EXPECT_NE(try_open(handle_of(own.get())), CUDA_SUCCESS);

  const Segment segment(1);
  CUdeviceptr managed = 0;
  CUdeviceptr pooled = 0;
  CU(cuMemAllocManaged(&managed, 8, CU_MEM_ATTACH_GLOBAL));
  CU(cuMemAllocAsync(&pooled, 8, nullptr));
  CU(cuCtxSynchronize());
  for (const CUdeviceptr other : {segment.get(), managed, pooled}) {
    EXPECT_EQ(attribute<int>(is_capable, other), 0);
    EXPECT_ERROR(handle_of(other), std::runtime_error, "cuIpcGetMemHandle");
  }
}

GPU_TEST(SimulatedHandles, NameTheBaseAndMayRefuseASecondOpen) {
  Exporter child;
  const std::string handle = child.ask("handle");
  const CUdeviceptr address = open_memory(handle);
  EXPECT_NE(address, from_bytes<CUdeviceptr>(child.ask("address")));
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

GPU_TEST(SimulatedHandles, AreRefusedForHostAndImportedMemory) {
  Exporter child;
  const CUdeviceptr imported = open_memory(child.ask("handle"));
  void* host = nullptr;
  CU(cuMemAllocHost(&host, 8));
  for (const CUdeviceptr address : {imported, address(host)}) {
    EXPECT_EQ(attribute<int>(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, address), 0);
    EXPECT_ERROR(handle_of(address), std::runtime_error, "INVALID_VALUE");
  }
  sim::set("export_any");
  EXPECT_EQ(try_open(handle_of(imported)), CUDA_ERROR_INVALID_VALUE);
}

}  // namespace
}  // namespace tensorlease::test
