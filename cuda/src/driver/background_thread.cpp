// SPDX-License-Identifier: Apache-2.0
// The loop of a background thread, and the exit handler that stops those which call the driver.
#include "driver/background_thread.hpp"

#include <cstdlib>
#include <thread>

#include "driver/driver.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/control_server.hpp"

namespace tensorlease::detail {

namespace {

constinit std::atomic<bool> exiting{false};
constinit std::atomic<int> running_steps{0};

// This exit handler is registered after the driver's own handlers, so it runs before them.
void stop_threads() {
  if (is_forked_from_cuda()) return;
  exiting.store(true);
  for (Deadline deadline(std::chrono::seconds(1));
       running_steps.load() != 0 && !deadline.passed();) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace

bool is_exiting() noexcept { return exiting.load(); }

BackgroundThread::BackgroundThread(Calls calls, Step step, std::function<void()> finish)
    : calls_(calls), step_(std::move(step)), finish_(std::move(finish)) {
  [[maybe_unused]] static const int registered = std::atexit(stop_threads);
  const auto enter = [](void* self) -> void* {
    pthread_setname_np(pthread_self(), "tensorlease-gpu");
    static_cast<BackgroundThread*>(self)->run();
    return nullptr;
  };
  const std::lock_guard lock(mutex_);
  if (const int error = start_thread_without_signals(thread_, enter, this); error != 0) {
    throw_system_error("cannot start a thread", error);
  }
}

BackgroundThread::~BackgroundThread() {
  if (pthread_equal(thread_, pthread_self()) != 0) {
    pthread_detach(thread_);
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  woken_.notify_one();
  pthread_join(thread_, nullptr);
}

void BackgroundThread::wake() noexcept {
  if (!sleeping_.load() || !sleeping_.exchange(false)) return;
  const std::lock_guard lock(mutex_);
  woken_.notify_one();
}

void BackgroundThread::wake_at_once() noexcept {
  const std::lock_guard lock(mutex_);
  is_urged_ = true;
  woken_.notify_one();
}

void BackgroundThread::run() {
  const bool calls_driver = calls_ == Calls::driver;
  if (calls_driver) RelaxedCaptureMode::keep_on_this_thread();

  std::unique_lock lock(mutex_);
  while (!stopping_) {
    sleeping_.store(true);
    is_urged_ = false;
    lock.unlock();
    std::optional<Timeout> pause = idle_period;
    running_steps.fetch_add(1);
    if (!calls_driver || !exiting.load()) ignore_errors([&] { pause = step_(); });
    if (!pause) std::exchange(finish_, nullptr)();
    running_steps.fetch_sub(1);
    if (!pause) return;

    const bool brief = *pause < idle_period;
    if (brief) sleeping_.store(false);
    lock.lock();
    woken_.wait_for(lock, *pause,
                    [&] { return stopping_ || is_urged_ || (!brief && !sleeping_.load()); });
  }
}

}  // namespace tensorlease::detail
