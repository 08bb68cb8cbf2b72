// SPDX-License-Identifier: Apache-2.0
#include "driver/worker.hpp"

#include <cstdlib>
#include <thread>

#include "driver/driver.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/control_server.hpp"

namespace tensorlease::detail {

namespace {

constinit std::atomic<bool> exiting{false};
constinit std::atomic<int> at_work{0};

// Registered after the driver's own handlers, so it runs before them.
void stop_workers() {
  if (is_forked_from_cuda()) return;
  exiting.store(true);
  for (Deadline deadline(std::chrono::seconds(1)); at_work.load() != 0 && !deadline.passed();) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace

bool is_exiting() noexcept { return exiting.load(); }

Worker::Worker(Step step, std::function<void()> finish)
    : step_(std::move(step)), finish_(std::move(finish)) {
  [[maybe_unused]] static const int registered = std::atexit(stop_workers);
  const auto enter = [](void* worker) -> void* {
    pthread_setname_np(pthread_self(), "tensorlease-gpu");
    static_cast<Worker*>(worker)->run();
    return nullptr;
  };
  const std::lock_guard lock(mutex_);
  if (const int error = start_thread_without_signals(thread_, enter, this); error != 0) {
    throw_system_error("cannot start a thread", error);
  }
}

Worker::~Worker() {
  if (pthread_equal(thread_, pthread_self()) != 0) {
    pthread_detach(thread_);
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  roused_.notify_one();
  pthread_join(thread_, nullptr);
}

void Worker::rouse() noexcept {
  if (!drowsy_.load() || !drowsy_.exchange(false)) return;
  const std::lock_guard lock(mutex_);
  roused_.notify_one();
}

void Worker::run() {
  // Otherwise a query here would invalidate a graph that another thread is capturing.
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver().exchange_capture_mode.insist(&mode);

  std::unique_lock lock(mutex_);
  while (!stopping_) {
    drowsy_.store(true);
    lock.unlock();
    std::optional<Timeout> pause = slow_pace;
    at_work.fetch_add(1);
    try {
      if (!exiting.load()) pause = step_();
    } catch (const std::exception&) {
      pause = slow_pace;
    }
    if (!pause) std::exchange(finish_, nullptr)();
    at_work.fetch_sub(1);
    if (!pause) return;

    const bool brief = *pause < slow_pace;
    if (brief) drowsy_.store(false);
    lock.lock();
    roused_.wait_for(lock, *pause, [&] { return stopping_ || (!brief && !drowsy_.load()); });
  }
}

}  // namespace tensorlease::detail
