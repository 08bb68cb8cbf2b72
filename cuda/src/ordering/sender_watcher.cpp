// SPDX-License-Identifier: Apache-2.0
// Finds the fences whose senders have died, and raises their counters.
#include "ordering/sender_watcher.hpp"

namespace tensorlease::detail {

bool has_sender_died(const Member& member, FencePoint point) noexcept {
  if (point.is_from(member.self())) return false;
  const HoldWord sender = member_with_id(member.region(), point.sender_id());
  return !sender || !point.is_from(sender) || reap_if_dead(member.region(), sender);
}

// The point may pass just before its sender ends, so it is checked again after the death is seen.
void fail_if_sender_died(const Member& member, Fence& fence, FencePoint point) noexcept {
  if (fence.has_passed(point) || !has_sender_died(member, point)) return;
  if (!fence.has_passed(point)) fence.failed.store(1);
}

SenderWatcher::SenderWatcher(const Member& member)
    : member_(member), thread_(BackgroundThread::Calls::no_driver, [this] {
        poll();
        return BackgroundThread::idle_period;
      }) {}

void SenderWatcher::watch(const void* waiter, Fence& fence, FencePoint point) {
  const std::lock_guard lock(mutex_);
  Waits& waits = waits_[waiter];
  waits.fence = &fence;
  waits.points.push_back(point);
}

void SenderWatcher::forget(const void* waiter) noexcept {
  const std::lock_guard lock(mutex_);
  waits_.erase(waiter);
}

void SenderWatcher::poll() {
  const std::lock_guard lock(mutex_);
  for (auto next = waits_.begin(); next != waits_.end();) {
    Fence& fence = *next->second.fence;
    std::vector<FencePoint>& points = next->second.points;
    for (const FencePoint point : points) fail_if_sender_died(member_, fence, point);
    std::erase_if(points, [&fence](FencePoint point) { return fence.has_passed(point); });
    // A live sender's queued write can lower the counter of a failed fence again, so that fence is
    // watched until `forget` is called.
    const bool failed = fence.failed.load() != 0;
    if (failed) fence.advance_to(fence.latest.load());
    next = points.empty() && !failed ? waits_.erase(next) : std::next(next);
  }
}

}  // namespace tensorlease::detail
