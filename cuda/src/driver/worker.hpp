// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>

#include "tensorlease/core/wait.hpp"

namespace tensorlease::detail {

/// True once the process has begun to exit, when the driver may be gone at any moment.
bool is_exiting() noexcept;

/// A thread, with all signals blocked, that repeats one step until the process begins to exit.
class Worker {
 public:
  /// Returns how long to sleep. If it returns nothing, the thread calls `finish`, which may destroy
  /// the worker, and ends. A step that throws is tried again later.
  using Step = std::function<std::optional<Timeout>()>;

  static constexpr Timeout slow_pace = std::chrono::milliseconds(20);

  explicit Worker(Step step, std::function<void()> finish = nullptr);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// Cuts a sleep short if it is as long as `slow_pace`.
  void rouse() noexcept;

 private:
  void run();

  Step step_;
  std::function<void()> finish_;
  std::mutex mutex_;
  std::condition_variable roused_;
  std::atomic<bool> drowsy_{false};
  bool stopping_ = false;
  pthread_t thread_{};
};

}  // namespace tensorlease::detail
