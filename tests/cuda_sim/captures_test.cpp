// SPDX-License-Identifier: Apache-2.0
// Tests which calls invalidate a graph capture, from its own thread and from another.
#include <array>
#include <thread>

#include "cuda_sim/driver_test.hpp"

namespace tensorlease::test {
namespace {

using namespace gpu;

constexpr auto global = CU_STREAM_CAPTURE_MODE_GLOBAL;
constexpr auto local = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
constexpr auto relaxed = CU_STREAM_CAPTURE_MODE_RELAXED;

struct Case {
  CUstreamCaptureMode of_capture;
  CUstreamCaptureMode of_caller;
  bool from_other_thread;
  bool breaks;
};

// Makes `call` during a capture of `stream`, and checks its result and that of the capture.
void check(const Case& given, const Stream& stream, const std::function<CUresult()>& call) {
  SCOPED_TRACE(
      testing::Message() << "capture mode " << given.of_capture << ", caller's mode "
                         << given.of_caller
                         << (given.from_other_thread ? ", other thread" : ", same thread"));
  CUcontext context = use_device();
  CUresult result = CUDA_ERROR_UNKNOWN;
  const auto call_in_mode = [&] {
    CUstreamCaptureMode mode = given.of_caller;
    CU(cuCtxSetCurrent(context));
    CU(cuThreadExchangeStreamCaptureMode(&mode));
    result = call();
    CU(cuThreadExchangeStreamCaptureMode(&mode));
  };
  CU(cuStreamBeginCapture(stream.get(), given.of_capture));
  if (given.from_other_thread) {
    std::thread(call_in_mode).join();
  } else {
    call_in_mode();
  }
  CUgraph graph = nullptr;
  EXPECT_EQ(cuStreamEndCapture(stream.get(), &graph),
            given.breaks ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS);
  EXPECT_EQ(result, given.breaks ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS);
  if (graph != nullptr) CU(cuGraphDestroy(graph));
}

GPU_TEST(DriverCaptures, ForbidAllocationAsTheModesSay) {
  const auto allocate = [] {
    CUdeviceptr address = 0;
    return cuMemAlloc(&address, block);
  };
  for (const auto of_capture : {global, local, relaxed}) {
    for (const auto of_caller : {global, local, relaxed}) {
      check({of_capture, of_caller, false, of_capture != relaxed && of_caller != relaxed}, Stream(),
            allocate);
      check({of_capture, of_caller, true, of_capture == global && of_caller == global}, Stream(),
            allocate);
    }
  }
}

GPU_TEST(DriverCaptures, AreInvalidatedByAContextEventOrAWaitInAnyMode) {
  CUcontext context = use_device();
  CUevent event = nullptr;
  CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  for (const auto mode : {global, relaxed}) {
    const Stream stream;
    const Stream other;
    check({mode, relaxed, true, true}, stream, [&] { return cuCtxRecordEvent(context, event); });
    check({mode, relaxed, false, true}, stream, [&] { return cuStreamSynchronize(stream.get()); });
    check({mode, global, true, false}, stream, [&] { return cuEventRecord(event, other.get()); });
  }
  EXPECT_NE(cuStreamBeginCapture(CU_STREAM_LEGACY, global), CUDA_SUCCESS);
}

GPU_TEST(SimulatedCaptures, TakeQueriesAndReleasesForUnsafe) {
  Exporter child;
  const std::string handle = child.ask("handle");
  const SharedPages pages;
  const Stream other;
  CUevent event = nullptr;
  CUdeviceptr own = 0;
  CUdeviceptr imported = 0;
  CU(cuEventCreate(&event, 0));
  CU(cuMemAlloc(&own, 1));
  const std::array<std::function<CUresult()>, 9> calls{
      [&] { return cuEventQuery(event); },
      [&] { return cuEventSynchronize(event); },
      [&] { return cuStreamQuery(other.get()); },
      [&] { return cuStreamSynchronize(other.get()); },
      [&] { return cuMemHostRegister(pages.data, block, 0); },
      [&] { return cuMemHostUnregister(pages.data); },
      [&] { return try_open(handle, &imported); },
      [&] { return cuIpcCloseMemHandle(imported); },
      [&] { return cuMemFree(own); }};
  for (const auto& call : calls) {
    SCOPED_TRACE(&call - calls.data());
    check({global, global, true, true}, Stream(), call);
    check({global, relaxed, true, false}, Stream(), call);
  }
}

}  // namespace
}  // namespace tensorlease::test
