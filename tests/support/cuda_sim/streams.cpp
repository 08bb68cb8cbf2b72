// SPDX-License-Identifier: Apache-2.0
// Simulates streams, and the device's thread that runs their work.
#include "support/cuda_sim/streams.hpp"

#include <pthread.h>
#include <semaphore.h>

#include <algorithm>
#include <csignal>
#include <ctime>
#include <map>
#include <thread>

#include "support/cuda_sim/captures.hpp"
#include "support/cuda_sim/memory.hpp"

namespace cuda_sim {
namespace {

using Streams = std::array<std::shared_ptr<Stream>, max_devices>;

struct Engine {
  std::map<CUstream, std::shared_ptr<Stream>> created;
  Streams legacy;
  std::map<std::uint64_t, Streams> per_thread;
  std::vector<std::shared_ptr<Stream>> busy;
  std::deque<std::function<void()>> host_functions;
  sem_t has_work{};
  sem_t has_host_function{};
  bool asleep = false;
};

Engine& engine() { return lasting<Engine>(); }

// A lower number is a higher priority. Priorities do not change the order in which work runs.
constexpr int greatest_priority = -5;

template <typename Function>
void unlocked(Function function) {
  driver.mutex.unlock();
  function();
  driver.mutex.lock();
}

// Other processes and plain stores end waits without telling anyone, so waiting is polling.
void back_off(int round) {
  const timespec time{0, round < 100 ? 20'000 : 500'000};
  unlocked([&] { ::nanosleep(&time, nullptr); });
}

bool advance(Stream& stream) {
  const std::uint64_t before = stream.done;
  while (!stream.queue.empty()) {
    Work& work = stream.queue.front();
    if ((driver.sticky == CUDA_SUCCESS || work.runs_after_fault) && !work.step()) break;
    stream.queue.pop_front();
    ++stream.done;
  }
  return stream.done != before;
}

bool run_ready_work() {
  if (driver.switches.paused != 0) return false;
  bool any = false;
  for (bool moved = true; moved; any = any || moved) {
    moved = false;
    for (const auto& stream : engine().busy) moved = advance(*stream) || moved;
    std::erase_if(engine().busy, [](const auto& stream) { return stream->queue.empty(); });
  }
  return any;
}

// The device's thread polls for a while after its last work, so a steady flow costs no wake-ups.
[[noreturn]] void run_device() {
  driver.mutex.lock();
  for (int idle = 0;; idle = std::min(idle + 1, 100)) {
    if (run_ready_work()) idle = 0;
    if (driver.switches.late_writes_ms > 0) {
      land_late_writes();
    } else if (idle == 100 && engine().busy.empty()) {
      engine().asleep = true;
      unlocked([] { ::sem_wait(&engine().has_work); });
      idle = 0;
    }
    back_off(idle);
  }
}

[[noreturn]] void run_host_functions() {
  in_host_function = true;
  while (true) {
    if (::sem_wait(&engine().has_host_function) != 0) continue;
    const std::lock_guard lock(driver.mutex);
    engine().host_functions.front()();
    engine().host_functions.pop_front();
    run_ready_work();
  }
}

void append(Stream& stream, Work work) {
  if (stream.queue.empty()) engine().busy.push_back(stream.shared_from_this());
  stream.queue.push_back(std::move(work));
  wake_device();
}

std::function<bool()> reaches_its_end(Stream& stream) {
  return [kept = stream.shared_from_this(), end = stream.done + stream.queue.size()] {
    return kept->done >= end;
  };
}

template <typename Predicate>
void follow(Stream& stream, Predicate chosen) {
  // NOLINTNEXTLINE(modernize-loop-convert): appending can grow the list
  for (std::size_t i = 0, count = engine().busy.size(); i < count; ++i) {
    Stream& other = *engine().busy[i];
    if (chosen(other)) append(stream, {reaches_its_end(other), {}, true});
  }
}

CUstream create_stream(unsigned flags, int priority) {
  expect(flags <= CU_STREAM_NON_BLOCKING);
  const auto stream = std::make_shared<Stream>(
      current_device(), flags == 0 ? Stream::Kind::blocking : Stream::Kind::non_blocking);
  stream->priority = std::clamp(priority, greatest_priority, 0);
  return engine().created.emplace(new_handle<CUstream>(), stream).first->first;
}

std::shared_ptr<Stream> default_stream(Streams& streams, Stream::Kind kind) {
  const int device = current_device();
  if (!streams.at(device)) streams.at(device) = std::make_shared<Stream>(device, kind);
  return streams.at(device);
}

void call_on_host(CUstream handle, const std::function<void(CUresult)>& function,
                  bool after_fault) {
  enum class Phase { queued, running, done };
  const auto step = [=, phase = std::make_shared<Phase>()] {
    if (*phase == Phase::running) return false;
    if (*phase == Phase::done) {
      *phase = Phase::queued;  // A graph runs the step again.
      return true;
    }
    *phase = Phase::running;
    engine().host_functions.emplace_back([=, status = driver.sticky] {
      unlocked([&] { function(status); });
      *phase = Phase::done;
    });
    ::sem_post(&engine().has_host_function);
    return false;
  };
  enqueue(*find_stream(handle), {step, {}, after_fault});
}

}  // namespace

void start_device() {
  ::sem_init(&engine().has_work, 0, 0);
  ::sem_init(&engine().has_host_function, 0, 0);
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(run_device).detach();
  std::thread(run_host_functions).detach();
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void wake_device() {
  if (engine().asleep) ::sem_post(&engine().has_work);
  engine().asleep = false;
}

std::shared_ptr<Stream> find_stream(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) {
    return default_stream(engine().legacy, Stream::Kind::legacy);
  }
  if (handle == CU_STREAM_PER_THREAD) {
    thread_local const std::uint64_t thread = new_id();
    return default_stream(engine().per_thread[thread], Stream::Kind::blocking);
  }
  const auto found = engine().created.find(handle);
  if (found == engine().created.end()) {
    diagnose("stream %p was destroyed, or never existed", static_cast<void*>(handle));
  }
  device_of(context_of(found->second->device));
  return found->second;
}

std::shared_ptr<Stream> after_all(int device) {
  refuse_if_capturing_on(device);
  auto stream = std::make_shared<Stream>(device, Stream::Kind::non_blocking);
  follow(*stream, [&](const Stream& other) { return other.device == device; });
  return stream;
}

bool are_ordered(const Stream& one, const Stream& other) {
  return one.device == other.device && one.kind != other.kind &&
         one.kind != Stream::Kind::non_blocking && other.kind != Stream::Kind::non_blocking;
}

bool is_clear(const Stream& stream) {
  return stream.queue.empty() && driver.switches.paused == 0 &&
         std::none_of(engine().busy.begin(), engine().busy.end(),
                      [&](const auto& other) { return are_ordered(stream, *other); });
}

void enqueue(Stream& stream, Work work) {
  if (is_capturing(stream)) return capture_work(stream, std::move(work));
  if (stream.queue.size() > 1024) make_progress();
  follow(stream, [&](const Stream& other) { return are_ordered(stream, other); });
  append(stream, std::move(work));
}

void make_progress() { run_ready_work(); }

void wait_until(const std::function<bool()>& condition) {
  for (int round = 0; !condition() && driver.sticky == CUDA_SUCCESS;) {
    if (!run_ready_work()) back_off(round++);
  }
  expect(driver.sticky == CUDA_SUCCESS, driver.sticky);
}

void finish(Stream& stream) {
  refuse_if_capturing(stream);
  if (!is_clear(stream))
    follow(stream, [&](const Stream& other) { return are_ordered(stream, other); });
  wait_until(reaches_its_end(stream));
}

void drain_under_lock() {
  const auto stream = std::make_shared<Stream>(0, Stream::Kind::non_blocking);
  follow(*stream, [](const Stream&) { return true; });
  driver.draining = true;
  const std::shared_ptr<void> unlock(nullptr, [](void*) { driver.draining = false; });
  finish(*stream);
}

void wait_for_driver_lock() {
  for (int round = 0; driver.draining;) back_off(round++);
}

void wait_for_host_functions() {
  make_progress();
  wait_until([] { return engine().host_functions.empty(); });
}

bool is_in_use(const Range& range) {
  for (const auto& stream : engine().busy) {
    for (const Work& work : stream->queue) {
      if (std::find(work.uses.begin(), work.uses.end(), &range) != work.uses.end()) return true;
    }
  }
  return false;
}

std::int64_t count_streams(std::string_view kind) {
  if (kind == "streams") return std::ssize(engine().created);
  if (kind != "work") return -1;
  std::int64_t count = 0;
  for (const auto& stream : engine().busy) count += std::ssize(stream->queue);
  return count;
}

}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return api(Needs::context, [&] { out(stream) = create_stream(flags, 0); });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return api(Needs::context, [&] { out(stream) = create_stream(flags, priority); });
}

CUresult cuStreamGetPriority(CUstream stream, int* priority) {
  return api(Needs::init, [&] { out(priority) = find_stream(stream)->priority; });
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return api(Needs::context, [&] {
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = greatest_priority;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return api(Needs::no_fault, [&] {
    abandon_capture(*find_stream(stream));
    expect(engine().created.erase(stream) == 1, CUDA_ERROR_INVALID_HANDLE);
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return api(Needs::init, [&] { out(context) = context_of(find_stream(stream)->device); });
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext* context, CUgreenCtx* green) {
  return api(Needs::init, [&] {
    out(context) = context_of(find_stream(stream)->device);
    if (green != nullptr) *green = nullptr;
  });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return api(Needs::init, [&] { out(id) = find_stream(stream)->id; });
}

CUresult cuStreamQuery(CUstream handle) {
  return api(Needs::no_fault, [&] {
    const auto stream = find_stream(handle);
    refuse_if_capturing(*stream);
    if (stream->queue.empty()) return CUDA_SUCCESS;
    make_progress();
    return CUDA_ERROR_NOT_READY;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return api(Needs::no_fault, [&] { finish(*find_stream(stream)); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return api(Needs::no_fault, [&] {
    expect(function != nullptr);
    call_on_host(
        stream, [=](CUresult) { function(data); }, false);
  });
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback function, void* data,
                             unsigned flags) {
  return api(Needs::no_fault, [&] {
    expect(function != nullptr && flags == 0);
    call_on_host(
        stream, [=](CUresult status) { function(stream, status, data); }, true);
  });
}
