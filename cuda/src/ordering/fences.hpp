// SPDX-License-Identifier: Apache-2.0
// Orders a storage's readers after its writers, across processes.
//
// Each device storage has a fence, whose points are numbered. A sender makes its stream wait for
// the latest point, takes the next number with a CAS, and queues a write of that number to the
// fence's `passed` counter. So the latest point stands for all earlier points, and any number of
// receivers can wait for it at any later time, even after the sender has ended.
//
// Other streams can wait for a number as soon as it is taken, so a process queues no wait until it
// has queued the writes of all the numbers that it has taken. A write then stands only behind waits
// for numbers that were taken before its own, and streams cannot wait for one another in a circle.
//
// A stream that waits for a dead process's event may never continue, and nothing can unblock it. A
// stream that waits for `passed` can be unblocked: the waiting process also watches the sender, and
// if the sender dies first, that process sets `failed` and writes the number itself.
//
// Where streams cannot reach the heap, the sender records an interprocess event instead, and writes
// `passed` from the host when that event completes. Only then is the event reused. Receivers poll
// the event from the host.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "driver/background_thread.hpp"
#include "memory/pinning.hpp"
#include "memory/records.hpp"
#include "ordering/stream_event.hpp"

namespace tensorlease::detail {

/// What one `DeviceHold` knows of its storage's fence. The mutex of that hold guards this struct.
struct FenceUser {
  Fence& fence;
  const Gpu& gpu;
  std::shared_ptr<PinnedMapping> mapping = nullptr;  ///< Lets streams reach the `passed` counter.
  FencePoint sent = {};                              ///< The last point that this user added.
  bool watched = false;
};

/// Marks the fence as failed if the sender of `point` has died before the point passed.
void fail_if_sender_died(const Member& member, Fence& fence, FencePoint point) noexcept;

/// Adds fence points, waits for them and watches their senders, for one member. This class is
/// thread-safe.
class Fences {
 public:
  Fences(Member& member, PinCache& pins);
  ~Fences();

  [[nodiscard]] bool use_counters() const noexcept { return use_counters_.load(); }

  /// Orders `stream` after `point`, and returns whether that queued a wait on the stream. Throws
  /// `ProducerGone` if the fence has failed.
  bool order(FenceUser& user, CUstream stream, FencePoint point);
  /// Adds a point after the work on `stream`, which must be ordered after `latest`. Returns false
  /// if another sender has added a later point.
  bool add(FenceUser& user, CUstream stream, FencePoint latest);
  /// Waits on the host for `point`, and returns false on a timeout. Throws `ProducerGone` if the
  /// fence has failed.
  bool wait(Fence& fence, const Gpu& gpu, FencePoint point, Timeout timeout);
  /// Stops watching a user's fence. Call this after the user's streams have passed their waits, and
  /// before its hold is released.
  void forget(const FenceUser& user) noexcept;

  /// Closes idle events that were opened from other processes.
  void evict(bool all_idle) { events_.evict(all_idle); }
  /// Returns whether a point that this member added has yet to pass.
  [[nodiscard]] bool has_pending();

 private:
  /// A point that this process has added or queued a wait for, and has not yet seen pass.
  struct PendingFence {
    FencePoint point;
    Clock::time_point since;
    std::optional<StreamEvent> event;  ///< If set, the host writes `passed` when this completes.
  };
  /// What the watcher thread knows of one user. Of the user itself, it reads only `fence` and
  /// `gpu`.
  struct WatchedFence {
    CUdeviceptr counter = 0;
    std::vector<PendingFence> pending;
    bool unblocked = false;
  };

  CUdeviceptr counter_address(FenceUser& user);
  [[nodiscard]] bool has_passed(Fence& fence, FencePoint point) const;
  bool event_is_complete(const Fence& fence, const Gpu& gpu, FencePoint point);
  void signal(FenceUser& user, CUstream stream, CUdeviceptr counter);
  void watch(FenceUser& user, FencePoint point, std::optional<StreamEvent> event = std::nullopt);
  Timeout poll_all();
  void poll(const FenceUser& user, WatchedFence& watch, bool probe);
  static void unblock_streams(const FenceUser& user, WatchedFence& watch);
  static CUstream private_stream(const Gpu& gpu);

  Member& member_;
  PinCache& pins_;
  std::atomic<bool> use_counters_;
  // The key is the sender and the event's handle.
  ResourceCache<std::pair<std::uint64_t, std::array<std::uint64_t, 8>>, CUevent_st> events_{
      std::chrono::seconds(2)};
  RateLimiter probes_{BackgroundThread::idle_period / 2};
  std::mutex mutex_;
  std::unordered_map<const FenceUser*, WatchedFence> watched_;
  // Watching needs its own thread. The runtime's thread frees and closes memory, which may wait for
  // the very streams that have to be unblocked.
  BackgroundThread watcher_;
};

}  // namespace tensorlease::detail
