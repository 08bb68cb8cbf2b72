// SPDX-License-Identifier: Apache-2.0
// Tests which threads and processes may use a context, and which devices they see.
#include <thread>

#include "cuda_sim/driver_test.hpp"

namespace tensorlease::test {
namespace {

using namespace gpu;

GPU_TEST(DriverContexts, BelongToAThreadAndAProcess) {
  std::thread([] { EXPECT_ERROR(Memory(1), std::runtime_error, "INVALID_CONTEXT"); }).join();
  Child::fork([](Parent&) { EXPECT_EQ(cuInit(0), CUDA_ERROR_NOT_INITIALIZED); }).join();
}

TEST(DriverDevices, CanAllBeHidden) {
  Child::exec([](Parent&) {
    int count = 0;
    set_environment("CUDA_VISIBLE_DEVICES", "");
    EXPECT_EQ(cuDeviceGetCount(&count), CUDA_ERROR_NOT_INITIALIZED);
    EXPECT_EQ(cuInit(0), CUDA_ERROR_NO_DEVICE);
  }).join();
}

GPU_TEST(DriverMultiGpu, AnEventBelongsToOneContext) {
  const Stream stream;
  CUevent event = nullptr;
  use_device(1);
  CU(cuEventCreate(&event, 0));
  EXPECT_EQ(cuEventRecord(event, stream.get()), CUDA_ERROR_INVALID_HANDLE);
  CU(cuEventRecord(event, nullptr));
  use_device(0);
  CU(cuStreamWaitEvent(stream.get(), event, 0));
  EXPECT_TRUE(becomes_idle(stream, wait_limit));
}

GPU_TEST(SimulatedContexts, FaultOnAnotherDevicesMemory) {
  const Memory memory(1);
  use_device(1);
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

TEST(SimulatedDevices, AreCountedAndVersionedAsTheSwitchesSay) {
  Child::exec([](Parent&) {
    sim::set("devices", 3);
    sim::set("driver_version", 12040);
    int count = 0;
    int version = 0;
    CU(cuInit(0));
    CU(cuDeviceGetCount(&count));
    CU(cuDriverGetVersion(&version));
    EXPECT_EQ(count, 3);
    EXPECT_EQ(version, 12040);
  }).join();
}

}  // namespace
}  // namespace tensorlease::test
