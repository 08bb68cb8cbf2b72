// SPDX-License-Identifier: Apache-2.0
// The threads on which this layer polls, watches and frees.
#pragma once

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>

#include "tensorlease/core/wait.hpp"

namespace tensorlease::detail {

/// Returns true once the process has begun to exit. From then on the driver may shut down at any
/// moment.
bool is_exiting() noexcept;

/// A thread, with all signals blocked, that repeats one step.
class BackgroundThread {
 public:
  /// A step returns how long to sleep before the next step. If it returns nothing, the thread calls
  /// `finish`, which may destroy this object, and ends. A step that throws is tried again later.
  using Step = std::function<std::optional<Timeout>()>;

  static constexpr Timeout idle_period = std::chrono::milliseconds(20);

  /// A thread that calls the driver stops when the process begins to exit.
  enum class Calls : std::uint8_t { driver, no_driver };

  BackgroundThread(Calls calls, Step step, std::function<void()> finish = nullptr);
  ~BackgroundThread();

  /// Ends the current sleep early if that sleep is at least `idle_period` long.
  void wake() noexcept;
  /// Ends any sleep early, at the cost of a system call each time.
  void wake_at_once() noexcept;

 private:
  void run();

  const Calls calls_;
  Step step_;
  std::function<void()> finish_;
  std::mutex mutex_;
  std::condition_variable woken_;
  std::atomic<bool> sleeping_{false};
  bool is_urged_ = false;
  bool stopping_ = false;
  pthread_t thread_{};
};

}  // namespace tensorlease::detail
