// SPDX-License-Identifier: Apache-2.0
// Tests which calls of the simulation wait for unrelated work, and hold up other threads meanwhile.
#include <atomic>
#include <future>

#include "cuda_sim/driver_test.hpp"

namespace tensorlease::test {
namespace {

using namespace std::chrono_literals;
using namespace gpu;

// Makes a driver call on another thread, and returns once the driver has admitted it.
std::future<void> start_call(const char* name, const std::function<void()>& call) {
  const std::int64_t before = sim::calls(name);
  auto result = std::async(std::launch::async, [call] {
    use_device();
    call();
  });
  EXPECT_TRUE(eventually([&] { return sim::calls(name) > before; })) << name;
  return result;
}

bool stays_blocked(const std::future<void>& call) {
  return call.wait_for(20ms) == std::future_status::timeout;
}

bool returns(std::future<void>& call) {
  if (call.wait_for(wait_limit) != std::future_status::ready) return false;
  call.get();
  return true;
}

// Checks whether `call` waits for a busy stream, and whether another thread's call waits with it.
void expect_draining(bool drains, const char* name, const std::function<void()>& call) {
  SCOPED_TRACE(name);
  const Stream busy;
  const Stream idle;
  Gate gate(busy.get());
  auto caller = start_call(name, call);
  auto bystander = std::async(std::launch::async, [&] { EXPECT_TRUE(idle.idle()); });
  if (drains) {
    EXPECT_TRUE(stays_blocked(caller));
    EXPECT_TRUE(stays_blocked(bystander));
    gate.open();
  }
  EXPECT_TRUE(returns(caller));
  EXPECT_TRUE(returns(bystander));
}

GPU_TEST(SimulatedDriverLock, IsHeldWhileAFreeACloseOrAnUnregistrationDrainsTheDevice) {
  Exporter child;
  const SharedPages pages;
  for (const bool drains : {true, false}) {
    CUdeviceptr own = 0;
    CU(cuMemAlloc(&own, block));
    const CUdeviceptr imported = open_memory(child.ask("handle"));
    CU(cuMemHostRegister(pages.data, block, 0));
    expect_draining(drains, "cuMemFree", [&] { CU(cuMemFree(own)); });
    expect_draining(drains, "cuIpcCloseMemHandle", [&] { CU(cuIpcCloseMemHandle(imported)); });
    expect_draining(drains, "cuMemHostUnregister", [&] { CU(cuMemHostUnregister(pages.data)); });
    sim::set("blocking_free", 0);
  }
}

GPU_TEST(SimulatedDriverLock, IsHeldWhileAKernelsFirstLaunchDrainsTheDevice) {
  const Stream stream;
  CUfunction kernel = nullptr;
  const auto load = [&] {
    CUmodule module = nullptr;
    CU(cuModuleLoadData(&module, kernels_ptx));
    CU(cuModuleGetFunction(&kernel, module, "hold"));
  };
  const auto launch = [&] {
    std::uint64_t zero = 0;
    std::array<void*, 2> parameters{&zero, &zero};
    CU(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream.get(), parameters.data(), nullptr));
  };
  load();
  expect_draining(true, "cuLaunchKernel", launch);
  expect_draining(false, "cuLaunchKernel", launch);
  sim::set("lazy_loading", 0);
  load();
  expect_draining(false, "cuLaunchKernel", launch);
}

GPU_TEST(SimulatedRegistration, WaitsForAHostFunctionButNotForAKernel) {
  const SharedPages pages;
  const auto register_from = [&](std::size_t offset) {
    return [&pages, offset] { CU(cuMemHostRegister(pages.data + offset, mib, 0)); };
  };
  expect_draining(false, "cuMemHostRegister", register_from(0));

  static std::atomic<bool> may_return = false;
  const Stream stream;
  const CUhostFn function = [](void*) {
    EXPECT_TRUE(eventually([] { return may_return.load(); }));
  };
  CU(cuLaunchHostFunc(stream.get(), function, nullptr));
  auto caller = start_call("cuMemHostRegister", register_from(mib));
  EXPECT_TRUE(stays_blocked(caller));
  may_return = true;
  EXPECT_TRUE(returns(caller));
}

}  // namespace
}  // namespace tensorlease::test
