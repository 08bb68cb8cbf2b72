// SPDX-License-Identifier: Apache-2.0
// Orders a storage's readers after its writers, across processes.
//
// A storage's fences are numbered. A sender makes its stream wait for the latest, takes the next
// number with a CAS, and queues a write of it to `passed`. So the latest stands for all before it,
// and any number of receivers can wait for it at any later time, even after the sender has ended.
//
// Others can wait for a number as soon as it is taken, so a process queues no wait until the writes
// of the numbers that it has taken are queued. A write then stands only behind waits for numbers
// taken before its own, and streams cannot wait for one another in a circle.
//
// A stream that waits for a dead process's event may never go on, and nothing can free it. One that
// waits for `passed` can be: whoever waits also watches the sender, and if that dies first, sets
// `failed` and writes the number itself.
//
// Where streams cannot reach the heap, the sender records an interprocess event instead, and writes
// `passed` from the host when that completes. Only then is the event reused. Receivers poll it.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "driver/worker.hpp"
#include "memory/pinning.hpp"
#include "memory/records.hpp"
#include "ordering/marks.hpp"

namespace tensorlease::detail {

/// One hold's part in its storage's fence. The hold guards it.
struct FenceUser {
  Fence& fence;
  const Gpu& gpu;
  std::shared_ptr<Window> window = nullptr;
  FencePoint sent = {};  ///< its last
  bool watched = false;
};

/// Thread-safe.
class Fences {
 public:
  Fences(Member& member, Windows& windows);
  ~Fences();
  Fences(const Fences&) = delete;
  Fences& operator=(const Fences&) = delete;

  [[nodiscard]] bool use_counters() const noexcept { return use_counters_.load(); }

  /// Orders `stream` after `point`, and says whether that queued anything. Throws `ProducerGone`.
  bool order(FenceUser& user, CUstream stream, FencePoint point);
  /// Adds a fence after the work on `stream`, which must be ordered after `latest`. False if that
  /// is no longer the latest.
  bool add(FenceUser& user, CUstream stream, FencePoint latest);
  /// Waits on the host. Throws `ProducerGone`.
  bool wait(Fence& fence, const Gpu* gpu, FencePoint point, Timeout timeout);
  /// Call once the user's streams have passed their waits, and before the hold is released.
  void forget(const FenceUser& user) noexcept;

  /// Closes other processes' events.
  void evict(bool all_idle);
  /// Whether a fence of this member has yet to pass.
  [[nodiscard]] bool has_pending();

 private:
  struct Duty {
    FencePoint point;
    Clock::time_point since;
    std::optional<Mark> event;
  };
  struct Watch {
    Fence* fence = nullptr;
    const Gpu* gpu = nullptr;
    CUdeviceptr counter = 0;
    std::vector<Duty> duties;
    bool rescued = false;
  };
  class OpenEvent;

  CUdeviceptr counter_of(FenceUser& user);
  [[nodiscard]] bool has_passed(Fence& fence, FencePoint point) const;
  [[nodiscard]] bool is_dead(FencePoint point) const noexcept;
  bool event_is_complete(const Fence& fence, const Gpu& gpu, FencePoint point);
  void signal(FenceUser& user, CUstream stream, CUdeviceptr counter);
  void watch(FenceUser& user, FencePoint point, std::optional<Mark> event = std::nullopt);
  Timeout look();
  void judge(Watch& watch, bool probe);
  static void rescue(Watch& watch);
  static CUstream own_stream(const Gpu& gpu);

  Member& member_;
  Windows& windows_;
  std::atomic<bool> use_counters_;
  Cache<std::pair<std::uint64_t, std::array<std::uint64_t, 8>>, OpenEvent> events_;
  RateLimiter probes_{Worker::slow_pace / 2};
  std::mutex mutex_;
  std::unordered_map<const FenceUser*, Watch> watches_;
  // A thread of its own, since freeing or closing memory may wait for the streams that it frees.
  Worker watcher_;
};

}  // namespace tensorlease::detail
