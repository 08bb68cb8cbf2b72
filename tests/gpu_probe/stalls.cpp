// SPDX-License-Identifier: Apache-2.0
// These experiments find which calls stall other threads, or spoil their graph captures.
#include <algorithm>
#include <list>
#include <memory>
#include <thread>

#include "gpu_probe/experiments.hpp"
#include "support/gpu/sharing.hpp"

namespace tensorlease::test::probe {
namespace {

using namespace gpu;
using namespace std::chrono_literals;

// Makes `call` while a kernel runs. Meanwhile, another thread records an event on an idle stream.
void observe_stall(const std::string& subject, const std::function<void()>& call) {
  constexpr auto kernel_time = 400ms;
  const Stream busy;
  const Stream idle;
  CUevent event = nullptr;
  CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  CUcontext context = use_device();
  Clock::duration longest{};
  observe(subject, [&] {
    const std::jthread bystander([&](const std::stop_token& stop) {
      cuCtxSetCurrent(context);
      while (!stop.stop_requested()) {
        const auto start = Clock::now();
        cuEventRecord(event, idle.get());
        longest = std::max(longest, Clock::now() - start);
        std::this_thread::sleep_for(1ms);
      }
    });
    delay(kernel_time, busy.get());
    const auto start = Clock::now();
    call();
    return Clock::now() - start > kernel_time / 2 ? "waits for the kernel" : "does not wait";
  });
  busy.synchronize();
  observe("  meanwhile, another thread's calls", [&] {
    return std::string(longest > kernel_time / 2 ? "are blocked" : "go on") +
           " (the longest took " + microseconds(longest) + ")";
  });
}

using ContextRecord = CUresult (*)(CUcontext, CUevent);

// The probe must also start on a driver that is too old to have this call.
ContextRecord find_context_record() {
  void* function = nullptr;
  cuGetProcAddress("cuCtxRecordEvent", &function, 12050, CU_GET_PROC_ADDRESS_DEFAULT, nullptr);
  if (function == nullptr) throw Unavailable("cuCtxRecordEvent needs a driver for CUDA 12.5");
  return reinterpret_cast<ContextRecord>(function);
}

}  // namespace

void calls_that_hold_the_drivers_lock() {
  Exporter exporter;
  use_device();
  auto memory = std::make_unique<Memory>(block);
  observe_stall("cuMemFree", [&] { memory.reset(); });
  const CUdeviceptr imported = open_memory(exporter.ask("handle"));
  observe_stall("closing an import", [&] { CU(cuIpcCloseMemHandle(imported)); });

  // The kernels of `use_device` have all run, so this one comes from a second copy of their module.
  CUmodule module = nullptr;
  CU(cuModuleLoadData(&module, kernels_ptx));
  const Stream stream;
  CUfunction hold = nullptr;
  const auto launch = [&] {
    std::uint64_t zero = 0;
    std::array<void*, 2> parameters{&zero, &zero};
    if (hold == nullptr) CU(cuModuleGetFunction(&hold, module, "hold"));
    CU(cuLaunchKernel(hold, 1, 1, 1, 1, 1, 1, 0, stream.get(), parameters.data(), nullptr));
  };
  observe_stall("a kernel's first launch", launch);
  observe_stall("its second launch", launch);

  const SharedPages pages;
  static_cast<void>(pages.pin());
  observe_stall("unregistering", [&] { CU(cuMemHostUnregister(pages.data)); });
}

void calls_beside_a_capture() {
  CUcontext context = use_device();
  const Stream other;
  const Memory memory(block);
  CUevent event = nullptr;
  CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  CU(cuEventRecord(event, other.get()));
  const auto beside_capture = [&](const std::string& subject, CUstreamCaptureMode mode,
                                  const std::function<CUresult()>& call) {
    observe(subject, [&] {
      const Stream captured;
      CU(cuStreamBeginCapture(captured.get(), mode));
      CU(cuMemsetD8Async(memory.get(), 0, 1, captured.get()));
      CUresult result = CUDA_SUCCESS;
      std::thread([&] {
        cuCtxSetCurrent(context);
        result = call();
      }).join();
      CUgraph graph = nullptr;
      const bool survives = cuStreamEndCapture(captured.get(), &graph) == CUDA_SUCCESS;
      if (survives) CU(cuGraphDestroy(graph));
      return std::string(survives ? "the capture survives" : "the capture is invalidated") +
             ", and the call gives " + describe(result);
    });
  };
  const auto relaxed = [](const std::function<CUresult()>& call) {
    return [call] {
      CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
      cuThreadExchangeStreamCaptureMode(&mode);
      return call();
    };
  };
  constexpr auto global = CU_STREAM_CAPTURE_MODE_GLOBAL;
  const auto query = [&] { return cuEventQuery(event); };
  beside_capture("cuEventQuery", global, query);
  beside_capture("cuEventQuery on a relaxed thread", global, relaxed(query));
  beside_capture("cuEventRecord", global, [&] { return cuEventRecord(event, other.get()); });
  const auto record = [&, call = find_context_record()] { return call(context, event); };
  beside_capture("cuCtxRecordEvent", global, record);
  beside_capture("cuCtxRecordEvent on a relaxed thread", global, relaxed(record));
  beside_capture("cuCtxRecordEvent beside a thread-local capture",
                 CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, record);
}

void costs_of_context_events() {
  CUcontext context = use_device();
  const ContextRecord record = find_context_record();
  CUevent event = nullptr;
  CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  const auto call = [&] { CU(record(context, event)); };
  std::list<Stream> streams;
  // Torch makes its pools of 128 streams when a program first asks for one.
  for (const std::size_t count : {1, 130}) {
    while (streams.size() < count) delay(0ms, streams.emplace_back().get());
    CU(cuCtxSynchronize());
    const std::string subject = "cuCtxRecordEvent with " + std::to_string(count) + " streams, ";
    observe_cost(subject + "all idle", call, [] { CU(cuCtxSynchronize()); });
    const auto keep_busy = [&] {
      CU(cuCtxSynchronize());
      delay(5ms, streams.front().get());
    };
    keep_busy();
    observe_cost(subject + "one busy", call, keep_busy);
  }
}

}  // namespace tensorlease::test::probe
