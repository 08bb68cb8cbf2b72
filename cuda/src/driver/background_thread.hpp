// SPDX-License-Identifier: Apache-2.0
// The thread on which this layer polls the driver and frees idle resources.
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

/// A thread, with all signals blocked, that repeats one step until the process begins to exit.
class BackgroundThread {
 public:
  /// A step returns how long to sleep before the next step. If it returns nothing, the thread calls
  /// `finish`, which may destroy this object, and ends. A step that throws is tried again later.
  using Step = std::function<std::optional<Timeout>()>;

  static constexpr Timeout idle_period = std::chrono::milliseconds(20);

  explicit BackgroundThread(Step step, std::function<void()> finish = nullptr);
  ~BackgroundThread();

  /// Ends the current sleep early if that sleep is at least `idle_period` long.
  void wake() noexcept;

 private:
  void run();

  Step step_;
  std::function<void()> finish_;
  std::mutex mutex_;
  std::condition_variable woken_;
  std::atomic<bool> sleeping_{false};
  bool stopping_ = false;
  pthread_t thread_{};
};

}  // namespace tensorlease::detail
