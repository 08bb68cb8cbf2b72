// SPDX-License-Identifier: Apache-2.0
// This file has the experiments that the probe runs on a driver.
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <thread>

#include "gpu_probe/experiments.hpp"
#include "support/checks.hpp"
#include "support/cuda_sim/control.hpp"
#include "support/gpu/sharing.hpp"
#include "support/newer_linux.hpp"

namespace tensorlease::test::probe {
namespace {

using namespace gpu;
using namespace std::chrono_literals;

std::string yes_or_no(bool answer) { return answer ? "yes" : "no"; }

std::string contents(CUdeviceptr address, std::size_t size = block) {
  return holds_pattern(address, size, 1, nullptr) ? "intact" : "changed";
}

CUdeviceptr import_chunk(int fd) {
  const CUdeviceptr address = map_chunk(fd);
  grant(address, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  return address;
}

void drop_chunk(CUdeviceptr address) {
  CU(cuMemUnmap(address, block));
  CU(cuMemAddressFree(address, block));
}

// A fault would spoil every later finding, so the step most likely to cause a fault comes last.
void after_the_exporters_end(bool killed) {
  Exporter opened;
  Exporter unopened;
  use_device();
  const CUdeviceptr legacy = open_memory(opened.ask("handle"));
  const CUdeviceptr vmm = import_chunk(opened.chunk());
  const std::string handle = unopened.ask("handle");
  const std::string event = unopened.ask("event");
  const int chunk = unopened.chunk();
  for (Exporter* exporter : {&opened, &unopened}) {
    if (!killed) exporter->ask("exit");
    killed ? exporter->kill() : exporter->join();
  }
  // If the exporter's memory has been freed, this allocation may well reuse it.
  std::this_thread::sleep_for(100ms);
  const Memory other(32 * mib);
  CU(cuMemsetD8(other.get(), 0, 32 * mib));
  CU(cuCtxSynchronize());

  const std::string after = killed ? "after SIGKILL, " : "after exit, ";
  observe(after + "a VMM mapping", [&] { return contents(vmm); });
  observe(after + "a VMM descriptor imported now", [&] { return contents(import_chunk(chunk)); });
  observe(after + "a legacy import", [&] { return contents(legacy); });
  observe(after + "opening a memory handle", [&] { return describe(try_open(handle)); });
  observe(after + "opening an event handle", [&] { return open_event(event), "succeeds"; });
  observe(after + "closing a legacy import", [&] { return describe(cuIpcCloseMemHandle(legacy)); });
}

void an_event_whose_recorder_dies() {
  Exporter recorder;
  use_device();
  const Stream stream;
  CUevent event = open_event(recorder.ask("event"));
  recorder.tell({"close gate", "record"});
  CU(cuStreamWaitEvent(stream.get(), event, 0));
  observe("before the death, the event", [&] { return describe(cuEventQuery(event)); });
  recorder.kill();
  observe("within 2 s, a stream that waits for it",
          [&] { return becomes_idle(stream, 2s) ? "goes on" : "still waits"; });
  observe("then the event", [&] { return describe(cuEventQuery(event)); });
  observe("then work on another stream", [&] {
    const Stream other;
    delay(0ms, other.get());
    return becomes_idle(other, 2s) ? "runs" : "does not run";
  });
  observe("then recording it here", [&] {
    CU(cuEventRecord(event, CU_STREAM_PER_THREAD));
    return becomes_idle(stream, 200ms) ? "the stream has gone on" : "the stream still waits";
  });
}

void writes_of_a_killed_consumer(bool by_socket) {
  use_device();
  const Memory memory(block);
  std::array<int, 2> pair{};
  checked(::socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()), "socketpair");
  auto consumer = Child::exec(
      [](Parent& parent) {
        use_device();
        const CUdeviceptr address = open_memory(parent.arg(0));
        for (int i = 0; i <= 100; ++i) {
          delay(i < 100 ? 1ms : 2s, nullptr);
          CU(cuMemsetD8Async(address, 1, 1, nullptr));
        }
        parent.post_and_linger();
      },
      {handle_of(memory.get())});
  ::close(pair[1]);
  consumer.await();

  observe(by_socket ? "a write after its socket closed" : "a write after its pidfd signalled", [&] {
    pollfd sign{by_socket ? pair[0]
                          : checked(static_cast<int>(::syscall(SYS_pidfd_open, consumer.pid(), 0)),
                                    "pidfd_open"),
                POLLIN, 0};
    Clock::time_point seen;
    Clock::time_point marked;
    std::jthread watcher([&] {
      use_device();
      ::poll(&sign, 1, 10'000);
      seen = Clock::now();
      cuMemsetD8(memory.get(), 0, 1);
      cuCtxSynchronize();
      marked = Clock::now();
    });
    std::this_thread::sleep_for(5ms);
    const auto start = Clock::now();
    consumer.kill();
    watcher.join();
    std::this_thread::sleep_for(300ms);
    return std::string(first_byte(memory.get()) == 0 ? "not seen" : "SEEN") + " (the sign came " +
           microseconds(seen - start) + " after SIGKILL; writes in the next " +
           microseconds(marked - seen) + " would go unnoticed)";
  });
}

void calls_beside_a_running_kernel() {
  Exporter exporter;
  use_device();
  const Stream stream;
  const auto beside_kernel = [&](const char* subject, const std::function<void()>& call) {
    observe(subject, [&] {
      delay(150ms, stream.get());
      call();
      const bool waited = stream.idle();
      stream.synchronize();
      return waited ? "waits for it, or takes over 150 ms" : "does not wait";
    });
  };
  const std::string handle = exporter.ask("handle");
  const std::string event = exporter.ask("event");
  const int chunk = exporter.chunk();
  const SharedPages pages;
  CUdeviceptr at = 0;
  beside_kernel("opening a memory handle", [&] { at = open_memory(handle); });
  beside_kernel("closing it", [&] { CU(cuIpcCloseMemHandle(at)); });
  beside_kernel("opening an event", [&] { open_event(event); });
  beside_kernel("importing and mapping a chunk", [&] { at = import_chunk(chunk); });
  beside_kernel("unmapping it", [&] { drop_chunk(at); });
  beside_kernel("registering", [&] { at = pages.pin(); });
  beside_kernel("unregistering", [&] { CU(cuMemHostUnregister(pages.data)); });
  beside_kernel("cuMemAlloc and cuMemFree", [&] { const Memory memory(block); });
}

void a_stale_import() {
  Exporter exporter;
  use_device();
  const std::string address = exporter.ask("address");
  const std::string handle = exporter.ask("handle");
  const CUdeviceptr stale = open_memory(handle);
  observe("opening a handle again", [&] {
    const bool same = open_memory(handle) == stale;
    if (same) CU(cuIpcCloseMemHandle(stale));
    return same ? "gives the same address" : "gives another address";
  });
  exporter.tell({"set free_imported", "reallocate"});
  observe("a freed address is reused",
          [&] { return yes_or_no(exporter.ask("address") == address); });
  observe("opening its new handle beside the stale import",
          [&] { return describe(try_open(exporter.ask("handle"))); });
}

void small_neighbours() {
  Exporter exporter;
  use_device();
  const CUdeviceptr first = open_memory(exporter.ask("small"));
  CUdeviceptr second = 0;
  observe("two allocations of 4 KiB open", [&] {
    second = open_memory(exporter.ask("small"));
    return std::to_string(std::max(first, second) - std::min(first, second)) + " bytes apart";
  });
  if (second == 0) return;
  observe("the range of the second", [&] {
    CUdeviceptr base = 0;
    std::size_t size = 0;
    CU(cuMemGetAddressRange(&base, &size, second));
    return std::to_string(size) + " bytes, in which it lies at " + std::to_string(second - base);
  });
  observe("closing the first", [&] { return describe(cuIpcCloseMemHandle(first)); });
  observe("the second is then", [&] { return contents(second, 4 * kib); });
  observe("closing the second", [&] { return describe(cuIpcCloseMemHandle(second)); });
}

void costs() {
  Exporter exporter;
  use_device();
  const std::string handle = exporter.ask("handle");
  const std::string event_handle = exporter.ask("event");
  const int chunk = exporter.chunk();
  const Stream stream;
  const auto drain = [&] { stream.synchronize(); };
  const SharedPages pages(16 * mib);
  CUdeviceptr at = 0;
  CUevent event = nullptr;
  observe_cost(
      "opening a 2 MiB handle", [&] { at = open_memory(handle); },
      [&] { CU(cuIpcCloseMemHandle(at)); });
  observe_cost(
      "importing a 2 MiB chunk", [&] { at = import_chunk(chunk); }, [&] { drop_chunk(at); });
  observe_cost(
      "opening an event", [&] { event = open_event(event_handle); },
      [&] { CU(cuEventDestroy(event)); });
  event = open_event(event_handle);
  observe_cost(
      "recording it", [&] { CU(cuEventRecord(event, stream.get())); }, drain);
  observe_cost(
      "queueing a wait for it", [&] { CU(cuStreamWaitEvent(stream.get(), event, 0)); }, drain);
  observe_cost(
      "registering 16 MiB", [&] { at = pages.pin(); },
      [&] { CU(cuMemHostUnregister(pages.data)); });
  at = pages.pin();
  observe_cost(
      "queueing a value write", [&] { CU(cuStreamWriteValue32(stream.get(), at, 1, 0)); }, drain);
  observe_cost(
      "queueing a value wait", [&] { CU(cuStreamWaitValue32(stream.get(), at, 0, 0)); }, drain);
}

void the_event_limit() {
  use_device();
  observe("interprocess events created and recorded", [] {
    const auto end = Clock::now() + 8s;
    for (int count = 0;; ++count) {
      if (count == 50'000 || Clock::now() > end)
        return std::to_string(count) + ", and no limit found";
      CUevent event = nullptr;
      CUipcEventHandle handle;
      CUresult result = cuEventCreate(&event, ipc_event);
      if (result == CUDA_SUCCESS) result = cuIpcGetEventHandle(&handle, event);
      if (result == CUDA_SUCCESS) result = cuEventRecord(event, nullptr);
      if (result == CUDA_SUCCESS) continue;
      return std::to_string(count) + ", then " + describe(result) + " with " +
             std::to_string(descriptor_count()) + " descriptors open";
    }
  });
}

void value_waits() {
  const SharedPages pages;
  auto writer = Child::fork([&](Parent& parent) {
    use_device();
    const CUdeviceptr cell = pages.pin();
    parent.ask();
    CU(cuStreamWriteValue32(nullptr, cell, 1, 0));
    CU(cuCtxSynchronize());
    parent.post_and_linger();
  });
  use_device();
  const CUdeviceptr cell = pages.pin();
  writer.await();
  const auto wait_for = [&](std::uint32_t value, const std::function<void()>& write) {
    const Stream stream;
    CU(cuStreamWaitValue32(stream.get(), cell, value, 0));
    if (becomes_idle(stream, 100ms)) return "the wait ended before the write";
    write();
    return becomes_idle(stream, 1s) ? "ends the wait" : "does not end the wait";
  };
  observe("a write by another process's stream",
          [&] { return wait_for(1, [&] { writer.ask(); }); });
  observe("a write by the CPU", [&] {
    return wait_for(2, [&] { std::atomic_ref(*reinterpret_cast<std::uint32_t*>(pages.data)) = 2; });
  });
}

void chunk_identity() {
  Exporter exporter;
  use_device();
  std::optional<Segment> segment(2);
  const CUdeviceptr address = segment->get();
  observe("the granularity", [&] { return std::to_string(segment->chunk_size()) + " bytes"; });
  observe("two chunks of one reservation have different IDs", [&] {
    return yes_or_no(buffer_id(address) != buffer_id(address + segment->chunk_size()));
  });
  observe("a chunk mapped in another's place has a new ID", [&] {
    const std::uint64_t before = buffer_id(address);
    CUmemGenericAllocationHandle other = 0;
    const Segment source(1);
    CU(cuMemRetainAllocationHandle(&other, pointer(source.get())));
    CU(cuMemUnmap(address, source.size()));
    CU(cuMemMap(address, source.size(), 0, other, 0));
    CU(cuMemRelease(other));
    grant(address, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    return yes_or_no(buffer_id(address) != before);
  });
  observe("an imported chunk can be exported again",
          [&] { return yes_or_no(export_chunk(import_chunk(exporter.chunk())) >= 0); });
}

void registered_pages() {
  use_device();
  if (sim::active()) sim::set("replaced_pages");
  const SharedPages pages;
  const CUdeviceptr alias = pages.pin();
  const auto device_sees = [&](char value) {
    return sum(alias, 1, nullptr) == static_cast<std::uint64_t>(value)
               ? "the device sees it"
               : "the device does NOT see it";
  };
  auto child = Child::fork([&](Parent& parent) {
    pages.data[0] = 1;
    parent.post_and_linger();
  });
  observe("a forked child's write", [&] { return child.await(), device_sees(1); });
  observe("the parent's write after a fork", [&] { return device_sees(pages.data[0] = 2); });
  observe("a write after hole punching", [&] {
    pages.punch();
    return device_sees(pages.data[0] = 3);
  });
  observe("unregistering then", [&] { return describe(cuMemHostUnregister(pages.data)); });
}

// Returns the entry of CUDA_VISIBLE_DEVICES that selects the device which now has this ordinal.
std::string visible_name(int ordinal) {
  const char* const chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  if (chosen == nullptr) return std::to_string(ordinal);
  std::string rest = chosen;
  for (; ordinal > 0; --ordinal) rest.erase(0, rest.find(',') + 1);
  return rest.substr(0, rest.find(','));
}

void hidden_devices() {
  auto counter = Child::fork([](Parent& parent) {
    int count = 0;
    CU(cuInit(0));
    CU(cuDeviceGetCount(&count));
    parent.post_and_linger(std::to_string(count));
  });
  if (std::stoi(counter.await()) < 2) {
    return observe("memory of a hidden device", [] { return "not probed: it needs two devices"; });
  }
  const std::string second = visible_name(1);
  set_environment("CUDA_VISIBLE_DEVICES", visible_name(0));
  Exporter exporter;
  set_environment("CUDA_VISIBLE_DEVICES", second);
  use_device();
  observe("a hidden device's event", [&] { return open_event(exporter.ask("event")), "opens"; });
  observe("a hidden device's chunk", [&] { return contents(import_chunk(exporter.chunk())); });
  observe("a hidden device's block", [&] { return contents(open_memory(exporter.ask("handle"))); });
}

void surroundings() {
  CU(cuInit(0));
  observe("this run is under MPS", [] {
    int enabled = 0;
    CU(cuDeviceGetAttribute(&enabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 0));
    return yes_or_no(enabled != 0);
  });
  observe("MPS and MIG", [] { return "not probed: run this again under each, and compare"; });
  observe("sharing between containers or MIG instances",
          [] { return "not probed: it needs processes that were started apart"; });
}

}  // namespace

std::vector<Question> questions() {
  return {
      {"What is left after an exporter ends?",
       {[] { after_the_exporters_end(false); }, [] { after_the_exporters_end(true); }}},
      {"What becomes of a pending event whose recorder is killed?", {an_event_whose_recorder_dies}},
      {"Can a killed consumer still write?",
       {[] { writes_of_a_killed_consumer(true); }, [] { writes_of_a_killed_consumer(false); }}},
      {"Which calls wait for an unrelated kernel?", {calls_beside_a_running_kernel}},
      {"How do stale and neighbouring handles open?", {a_stale_import, small_neighbours}},
      {"What do the calls cost, and how many events can there be?", {costs, the_event_limit}},
      {"What ends a value wait on registered /dev/shm?", {value_waits}},
      {"Can VMM chunks be told apart, and passed on?", {chunk_identity}},
      {"What happens to registered pages after a fork or hole punching?", {registered_pages}},
      {"What changes with hidden devices, MPS, MIG and containers?",
       {hidden_devices, surroundings}},
      {"Which calls block other threads while a kernel runs?", {calls_that_hold_the_drivers_lock}},
      {"Does a killed process's address space last while its forked child lives?",
       {[] { a_lock_whose_holder_had_forked(false); },
        [] { a_lock_whose_holder_had_forked(true); }}},
      {"Which calls invalidate another thread's capture, and what does a context event cost?",
       {calls_beside_a_capture, costs_of_context_events}},
  };
}

}  // namespace tensorlease::test::probe
