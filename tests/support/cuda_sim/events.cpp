// SPDX-License-Identifier: Apache-2.0
// Simulates events. Each record has a number, and a wait is for one number, so later records do not
// change the wait.

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <utility>

#include "support/cuda_sim/captures.hpp"
#include "support/cuda_sim/memory.hpp"
#include "support/cuda_sim/streams.hpp"

namespace cuda_sim {
namespace {

struct Records {
  static constexpr std::uint64_t window = 4096;

  std::atomic<std::uint64_t>& word(std::uint64_t number) {
    return pending.at(number % window / 64);
  }
  static std::uint64_t mask(std::uint64_t number) { return std::uint64_t{1} << number % 64; }
  bool is_marked(std::uint64_t number) { return (word(number) & mask(number)) != 0; }
  // A record is made only once the record `window` numbers before it is complete.
  bool is_complete(std::uint64_t number) { return !is_marked(number) || latest - number >= window; }

  std::atomic<std::uint64_t> generation;
  std::atomic<std::uint64_t> latest;
  std::array<std::atomic<std::uint64_t>, window / 64> pending;
};

// A process keeps its interprocess events in a table, in a file that their importers map.
constexpr std::size_t table_size = 1 << 16;
constexpr std::size_t table_bytes = table_size * sizeof(Records);

struct Handle {
  std::uint64_t incarnation;
  std::uint64_t generation;
  std::uint64_t slot;
  pid_t pid;
  int fd;
};

struct Event {
  std::shared_ptr<Records> records;
  int device = 0;
  bool interprocess = false;
  bool imported = false;
  Handle handle{};
  // This is when the latest record completed. It is null for an event without timing.
  std::shared_ptr<std::chrono::steady_clock::time_point> time = nullptr;
  // This is set if the latest record was made in a capture.
  std::optional<CapturePoint> captured = std::nullopt;
};

struct Events {
  std::map<CUevent, Event> open;
  std::shared_ptr<File> table;
  std::vector<std::size_t> free_slots;
  std::size_t used_slots = 0;
  std::map<std::uint64_t, std::weak_ptr<File>> their_tables;
};

Events& events() { return lasting<Events>(); }

Records* slot_in(const File& table, std::size_t slot) {
  return reinterpret_cast<Records*>(table.start) + slot;
}

void make_interprocess(Event& event) {
  Events& all = events();
  expect(std::cmp_less(all.used_slots - all.free_slots.size(), driver.switches.max_ipc_events),
         CUDA_ERROR_OUT_OF_MEMORY);
  if (!all.table) all.table = std::make_shared<File>(File::create(table_bytes), table_bytes);
  if (all.free_slots.empty()) {
    expect(all.used_slots < table_size, CUDA_ERROR_OUT_OF_MEMORY);
    all.free_slots.push_back(all.used_slots++);
  }
  const std::size_t slot = all.free_slots.back();
  all.free_slots.pop_back();
  event.records = {slot_in(*all.table, slot),
                   [=](Records*) { events().free_slots.push_back(slot); }};
  event.interprocess = true;
  event.handle = {driver.incarnation, event.records->generation, slot, driver.pid, all.table->fd};
}

CUevent add(Event event) {
  return events().open.emplace(new_handle<CUevent>(), std::move(event)).first->first;
}

Event& find(CUevent handle) {
  expect(handle != nullptr, CUDA_ERROR_INVALID_HANDLE);
  const auto found = events().open.find(handle);
  if (found == events().open.end()) {
    diagnose("event %p was destroyed, or never existed", static_cast<void*>(handle));
  }
  return found->second;
}

Event& find_usable(CUevent handle) {
  Event& event = find(handle);
  if (event.imported && event.records->generation != event.handle.generation) {
    diagnose("an imported event was used after process %d destroyed the original",
             event.handle.pid);
  }
  return event;
}

// Returns a predicate that says whether the event's latest record, as of now, is complete.
auto completion(const Event& event) {
  if (event.captured) refuse_captured_event(*event.captured);
  return [records = event.records, number = event.records->latest.load(),
          exporter = event.imported ? event.handle.pid : 0] {
    if (records->is_complete(number)) return true;
    if (driver.switches.dead_event == 0 || exporter == 0 || alive(exporter)) return false;
    if (driver.switches.dead_event == 2) driver.sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
    return true;
  };
}

void record(Event& event, Stream& stream) {
  expect(event.device == stream.device, CUDA_ERROR_INVALID_HANDLE);
  event.captured = is_capturing(stream) ? std::optional(capture_point(stream)) : std::nullopt;
  if (event.captured) return;
  const auto records = event.records;
  const auto time = event.time;
  wait_until([&] { return !records->is_marked(records->latest + 1); });
  const std::uint64_t number = records->latest + 1;
  const auto complete = [=] {
    if (time) *time = std::chrono::steady_clock::now();
    records->word(number) &= ~Records::mask(number);
    return true;
  };
  if (is_clear(stream)) {
    complete();
  } else {
    records->word(number) |= Records::mask(number);
    enqueue(stream, {complete});
  }
  records->latest = number;
}

}  // namespace

std::int64_t count_events(std::string_view kind) {
  if (kind != "events" && kind != "imported_events") return -1;
  std::int64_t count = 0;
  for (const auto& [handle, event] : events().open) count += event.imported == (kind != "events");
  return count;
}

}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return api(Needs::context, [&] {
    expect(handle != nullptr && flags < 8);
    Event event{.records = nullptr, .device = current_device()};
    if ((flags & CU_EVENT_INTERPROCESS) != 0) {
      expect((flags & CU_EVENT_DISABLE_TIMING) != 0);
      make_interprocess(event);
    } else {
      event.records = std::make_shared<Records>();
    }
    if ((flags & CU_EVENT_DISABLE_TIMING) == 0) {
      event.time = std::make_shared<std::chrono::steady_clock::time_point>();
    }
    *handle = add(std::move(event));
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return api(Needs::no_fault, [&] {
    if (const Event& event = find(handle); !event.imported) ++event.records->generation;
    events().open.erase(handle);
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return api(Needs::no_fault, [&] { record(find_usable(event), *find_stream(stream)); });
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  return api(Needs::no_fault, [&] { record(find_usable(event), *after_all(device_of(context))); });
}

CUresult cuEventQuery(CUevent event) {
  return api(Needs::no_fault, [&] {
    if (completion(find_usable(event))()) return driver.sticky;
    make_progress();
    return CUDA_ERROR_NOT_READY;
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return api(Needs::no_fault, [&] { wait_until(completion(find_usable(event))); });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return api(Needs::no_fault, [&] {
    for (const Event* event : {&find(start), &find(end)}) {
      expect(event->time && event->records->latest != 0, CUDA_ERROR_INVALID_HANDLE);
      expect(completion(*event)(), CUDA_ERROR_NOT_READY);
    }
    const auto elapsed = *find(end).time - *find(start).time;
    out(milliseconds) = std::chrono::duration<float, std::milli>(elapsed).count();
  });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  return api(Needs::no_fault, [&] {
    expect(flags <= CU_EVENT_WAIT_EXTERNAL);
    const auto stream = find_stream(handle);
    const Event& awaited = find_usable(event);
    if (awaited.captured) return join_capture(*stream, *awaited.captured);
    if (is_capturing(*stream) && flags != CU_EVENT_WAIT_EXTERNAL && awaited.records->latest != 0) {
      invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    }
    auto is_complete = completion(awaited);
    if (!is_complete()) enqueue(*stream, {std::move(is_complete)});
  });
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* bytes, CUevent handle) {
  return api(Needs::no_fault, [&] {
    const Event& event = find(handle);
    expect(event.interprocess && !event.imported, CUDA_ERROR_INVALID_HANDLE);
    out(bytes) = {};
    std::memcpy(bytes, &event.handle, sizeof(Handle));
  });
}

CUresult cuIpcOpenEventHandle(CUevent* result, CUipcEventHandle bytes) {
  return api(Needs::context, [&] {
    Handle handle{};
    std::memcpy(&handle, &bytes, sizeof handle);
    expect(result != nullptr && handle.pid > 0 && handle.slot < table_size);
    expect(handle.incarnation != driver.incarnation, CUDA_ERROR_INVALID_CONTEXT);
    const auto gone = static_cast<CUresult>(driver.switches.dead_open_error);
    expect(alive(handle.pid), gone);

    auto table = events().their_tables[handle.incarnation].lock();
    if (!table) {
      const int fd = open_theirs(handle.pid, handle.fd);
      expect(fd >= 0, gone);
      table = std::make_shared<File>(fd, table_bytes);
      events().their_tables[handle.incarnation] = table;
    }
    const std::shared_ptr<Records> records(table, slot_in(*table, handle.slot));
    expect(records->generation == handle.generation);
    *result = add({records, current_device(), true, true, handle});
  });
}
