// SPDX-License-Identifier: Apache-2.0
// Unblocks this process's streams when a sender that they wait for has died or failed.
//
// The watcher must never call the driver, or wait for a thread that does. Calls such as `cuMemFree`
// hold the driver's lock until the GPU is idle, which it is not until the watcher has done its
// work. A store from the host is enough to end a stream's wait.
#pragma once

#include <mutex>
#include <unordered_map>
#include <vector>

#include "driver/background_thread.hpp"
#include "memory/records.hpp"
#include "tensorlease/core/member.hpp"

namespace tensorlease::detail {

/// Returns whether the sender of `point` is another member, and is dead.
bool has_sender_died(const Member& member, FencePoint point) noexcept;
/// Marks the fence as failed if the sender of `point` has died before the point passed.
void fail_if_sender_died(const Member& member, Fence& fence, FencePoint point) noexcept;

/// Watches fences on a thread of its own, for one member. This class is thread-safe.
class SenderWatcher {
 public:
  explicit SenderWatcher(const Member& member);

  /// Notes that a stream is about to wait for `point`. `waiter` stands for one hold on the storage.
  void watch(const void* waiter, Fence& fence, FencePoint point);
  /// Call this after the waiter's streams have passed their waits, and before its hold is released.
  void forget(const void* waiter) noexcept;

 private:
  struct Waits {
    Fence* fence = nullptr;
    std::vector<FencePoint> points;
  };

  void poll();

  const Member& member_;
  std::mutex mutex_;
  std::unordered_map<const void*, Waits> waits_;
  BackgroundThread thread_;
};

}  // namespace tensorlease::detail
