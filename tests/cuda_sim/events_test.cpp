// SPDX-License-Identifier: Apache-2.0
// Tests events, within a process and between two.
#include "cuda_sim/driver_test.hpp"

namespace tensorlease::test {
namespace {

using namespace std::chrono_literals;
using namespace gpu;

GPU_TEST(DriverEvents, AWaitIsForTheRecordBeforeIt) {
  const Stream held;
  const Stream early;
  const Stream late;
  CUevent event = nullptr;
  CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  EXPECT_EQ(cuEventQuery(event), CUDA_SUCCESS);
  CU(cuStreamWaitEvent(early.get(), event, 0));
  Gate gate(held.get());
  CU(cuEventRecord(event, held.get()));
  CU(cuStreamWaitEvent(late.get(), event, 0));
  delay(0ms, late.get());
  CU(cuEventRecord(event, early.get()));
  CU(cuEventSynchronize(event));
  EXPECT_TRUE(stays_busy(late));
  gate.open();
  EXPECT_TRUE(becomes_idle(late, wait_limit));
}

GPU_TEST(DriverEvents, OrderTheStreamsOfTwoProcesses) {
  CUevent event = nullptr;
  EXPECT_EQ(cuEventCreate(&event, CU_EVENT_INTERPROCESS), CUDA_ERROR_INVALID_VALUE);
  Exporter child;
  const Stream stream;
  event = open_event(child.ask("event"));
  child.tell({"close gate", "record"});
  EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
  CU(cuStreamWaitEvent(stream.get(), event, 0));
  delay(0ms, stream.get());
  EXPECT_TRUE(stays_busy(stream));
  child.ask("open gate");
  EXPECT_TRUE(becomes_idle(stream, wait_limit));
  CU(cuEventDestroy(event));
}

GPU_TEST(DriverEvents, CanCoverAContext) {
  const Stream stream;
  CUevent event = nullptr;
  CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  Gate gate(stream.get());
  CU(cuCtxRecordEvent(use_device(), event));
  EXPECT_FALSE(eventually(20ms, [&] { return cuEventQuery(event) != CUDA_ERROR_NOT_READY; }));
  gate.open();
  EXPECT_TRUE(eventually([&] { return cuEventQuery(event) == CUDA_SUCCESS; }));
}

GPU_TEST(SimulatedEvents, KeepAWaitWhenTheImporterRecordsAgain) {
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

GPU_TEST(SimulatedEvents, AreCapped) {
  CUevent event = nullptr;
  sim::set("max_ipc_events", 1);
  CU(cuEventCreate(&event, ipc_event));
  EXPECT_EQ(cuEventCreate(&event, ipc_event), CUDA_ERROR_OUT_OF_MEMORY);
}

TEST(SimulatedEvents, CannotOutliveTheOriginal) {
  expect_death("destroyed the original", [] {
    Exporter child;
    CUevent event = open_event(child.ask("event"));
    child.ask("destroy event");
    cuEventQuery(event);
  });
}

}  // namespace
}  // namespace tensorlease::test
