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

#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "memory/pinning.hpp"
#include "memory/records.hpp"
#include "ordering/sender_watcher.hpp"
#include "ordering/stream_event.hpp"

namespace tensorlease::detail {

/// What one `DeviceHold` knows of its storage's fence. The mutex of that hold guards this struct.
struct FenceUser {
  Fence& fence;
  const Gpu& gpu;
  std::shared_ptr<PinnedMapping> mapping = nullptr;  ///< Lets streams reach the `passed` counter.
  FencePoint sent = {};                              ///< The last point that this user added.
  bool has_waited = false;                           ///< Whether this user has queued a wait.
};

/// Adds fence points, waits for them and watches their senders, for one member. This class is
/// thread-safe.
class Fences {
 public:
  /// `start_polling` is called when `poll` has an event to poll.
  Fences(Member& member, PinCache& pins, std::function<void()> start_polling);
  ~Fences();

  [[nodiscard]] bool use_counters() const noexcept {
    return counters_allowed_.load() && !cannot_register_.load();
  }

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

  /// Passes the points whose events are complete, and fails the points of a broken context. Returns
  /// how soon it needs to be called again.
  Timeout poll();
  /// Closes the events that were opened from other processes.
  void close_idle_events() { events_.evict_idle(); }
  /// Returns whether a point that this member added has yet to pass.
  [[nodiscard]] bool has_pending();

 private:
  /// A point that this process has added, and has not yet seen pass.
  struct SentPoint {
    FencePoint point;
    Clock::time_point since;
    std::optional<StreamEvent> event;  ///< If set, the host writes `passed` when this completes.
  };

  CUdeviceptr counter_address(FenceUser& user);
  bool queue_wait(FenceUser& user, CUstream stream, FencePoint point);
  [[nodiscard]] bool has_passed(Fence& fence, FencePoint point) const;
  bool event_is_complete(const Fence& fence, const Gpu& gpu, FencePoint point);
  void signal(FenceUser& user, CUstream stream, CUdeviceptr counter);
  void note_sent(const FenceUser& user, std::optional<StreamEvent> event);

  Member& member_;
  PinCache& pins_;
  const std::function<void()> start_polling_;
  std::atomic<bool> counters_allowed_;
  std::atomic<bool> cannot_register_{false};
  RateLimiter registration_retries_{std::chrono::seconds(1)};
  // The key is the sender and the event's handle.
  ResourceCache<std::pair<std::uint64_t, std::array<std::uint64_t, 8>>, CUevent_st> events_;
  std::mutex mutex_;  // It guards `sent_`, of whose keys only `fence` and `gpu` are read.
  std::unordered_map<const FenceUser*, std::vector<SentPoint>> sent_;
  std::atomic<bool> polls_events_{false};
  RateLimiter counter_polls_{BackgroundThread::idle_period / 2};
  SenderWatcher watcher_;
};

}  // namespace tensorlease::detail
