// SPDX-License-Identifier: Apache-2.0
// The fence protocol, and the thread that unblocks streams whose sender has died.
#include "ordering/fences.hpp"

#include <bit>
#include <cstdlib>
#include <thread>

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

using namespace std::chrono_literals;

constexpr Timeout poll_period = 50us;
// If a point that this process added is pending for this long, the context is checked for a fatal
// error.
constexpr Timeout context_check_delay = 200ms;
constexpr Timeout max_exit_wait = 5s;

// A thread holds this mutex from taking a number until it has queued the write. All domains share
// the mutex, since they can share a stream, and streams can wait for one another.
constinit std::mutex add_mutex;

// Raises `passed` to `point` from the host.
void advance(Fence& fence, FencePoint point) noexcept {
  for (std::uint32_t seen = fence.passed.load();
       static_cast<std::int32_t>(seen - point.number()) < 0;) {
    if (fence.passed.compare_exchange_weak(seen, point.number())) break;
  }
}

// Every `Fences` object of the process, and the mutex that guards the list. It is never destroyed.
constinit std::mutex instances_mutex;
std::vector<Fences*>& instances() {
  static auto* const all = new std::vector<Fences*>;
  return *all;
}

// Exiting discards a process's queued work, so this handler first waits for the process's points.
void wait_at_exit() {
  if (is_forked_from_cuda()) return;
  const std::lock_guard lock(instances_mutex);
  for (Deadline deadline(max_exit_wait);
       std::ranges::any_of(instances(), &Fences::has_pending) && !deadline.passed();) {
    std::this_thread::sleep_for(poll_period);
  }
}

bool is_dead(const Member& member, FencePoint point) noexcept {
  if (point.is_from(member.self())) return false;
  const HoldWord sender = member_with_id(member.region(), point.sender_id());
  return !sender || !point.is_from(sender) || reap_if_dead(member.region(), sender);
}

}  // namespace

// The point may pass just before its sender ends, so it is checked again after the death is seen.
void fail_if_sender_died(const Member& member, Fence& fence, FencePoint point) noexcept {
  if (fence.has_passed(point) || !is_dead(member, point)) return;
  if (!fence.has_passed(point)) fence.failed.store(1);
}

Fences::Fences(Member& member, PinCache& pins)
    : member_(member),
      pins_(pins),
      use_counters_(counters_are_allowed()),
      watcher_([this] { return poll_all(); }) {
  [[maybe_unused]] static const int registered = std::atexit(wait_at_exit);
  const std::lock_guard lock(instances_mutex);
  instances().push_back(this);
}

Fences::~Fences() {
  const std::lock_guard lock(instances_mutex);
  std::erase(instances(), this);
}

// Returns the device address of `passed`, or 0 if streams cannot reach it.
CUdeviceptr Fences::counter_address(FenceUser& user) {
  if (!user.mapping && use_counters_.load()) {
    try {
      user.mapping = pins_.pin(user.gpu, &user.fence.passed, sizeof user.fence.passed);
    } catch (const DeviceError&) {
      use_counters_.store(false);
    }
  }
  return user.mapping ? user.mapping->on_device(&user.fence.passed) : 0;
}

bool Fences::has_passed(Fence& fence, FencePoint point) const {
  fail_if_sender_died(member_, fence, point);
  // `failed` is set before `unblock_streams` raises `passed`, so it must be read after `passed`.
  const bool passed = fence.has_passed(point);
  if (fence.failed.load() != 0) {
    throw ProducerGone(
        "a process that sent it died or failed before its work on it was done, so its elements "
        "cannot be trusted");
  }
  return passed;
}

bool Fences::order(FenceUser& user, CUstream stream, FencePoint point) {
  if (has_passed(user.fence, point)) return false;
  if (const CUdeviceptr counter = counter_address(user); counter != 0) {
    watch(user, point);
    const ContextGuard guard(user.gpu);
    // `point` may depend on a point that another thread is adding, whose write must be queued
    // first.
    add_mutex.lock();
    add_mutex.unlock();
    if (!driver().wait_value.fails_with(CUDA_ERROR_NOT_SUPPORTED, stream, counter, point.number(),
                                        CU_STREAM_WAIT_VALUE_GEQ)) {
      return true;
    }
    use_counters_.store(false);
  }
  if (const Timeout timeout = member_.context().lock_timeout;
      !wait(user.fence, user.gpu, point, timeout)) {
    throw TimeoutError(cat("waited ", format_duration(timeout.count()), " for the GPU work of ",
                           describe_member(member_.region(), point.sender_id())));
  }
  return false;
}

bool Fences::wait(Fence& fence, const Gpu& gpu, FencePoint point, Timeout timeout) {
  for (PeerDeadline deadline(timeout); !has_passed(fence, point);) {
    // The event of a dead process may seem complete.
    if (event_is_complete(fence, gpu, point) && !is_dead(member_, point)) {
      advance(fence, point);
      continue;
    }
    if (deadline.passed()) return false;
    sleep_for(poll_period);
  }
  return true;
}

// If the sender has reused the event meanwhile, the query is about later work. A true result is
// still right, because an event is reused only after its point has passed.
bool Fences::event_is_complete(const Fence& fence, const Gpu& gpu, FencePoint point) {
  if (point.is_from(member_.self()) || fence.event_point.load() != point) return false;
  std::array<std::uint64_t, 8> handle{};
  std::ranges::copy(fence.event, handle.begin());
  if (fence.event_point.load() != point) return false;
  try {
    const ContextGuard guard(gpu);
    const auto open = [&] {
      CUevent event = nullptr;
      driver().open_event(&event, std::bit_cast<CUipcEventHandle>(handle));
      return std::shared_ptr<CUevent_st>(event, [&gpu](CUevent opened) {
        try_in_context(gpu, [opened](const Driver& calls) { calls.destroy_event.retry(opened); });
      });
    };
    const HoldWord sender = member_with_id(member_.region(), point.sender_id());
    return driver().query_event.attempt(events_.get({sender.bits(), handle}, open).get()) ==
           CUDA_SUCCESS;
  } catch (const DeviceError&) {
    return false;  // The sender also writes `passed`, only a little later.
  }
}

bool Fences::add(FenceUser& user, CUstream stream, FencePoint latest) {
  const CUdeviceptr counter = counter_address(user);
  const ContextGuard guard(user.gpu);
  const FencePoint mine(member_.self(), latest.number() + 1);
  const std::lock_guard lock(add_mutex);
  if (!user.fence.latest.compare_exchange_strong(latest, mine)) return false;
  critical_window();
  user.sent = mine;
  try {
    signal(user, stream, counter);
  } catch (...) {
    // Other streams may already be waiting for this number, so the point must either pass or fail.
    if (!driver().synchronize_stream.retry(stream)) {
      user.fence.failed.store(1);
      throw;
    }
    advance(user.fence, mine);
  }
  return true;
}

// Arranges for `passed` to reach the point that was just added, after the work on `stream`.
void Fences::signal(FenceUser& user, CUstream stream, CUdeviceptr counter) {
  if (counter != 0 &&
      driver().write_value.attempt(stream, counter, user.sent.number(), 0) == CUDA_SUCCESS) {
    return watch(user, user.sent);
  }
  std::optional<StreamEvent> event = StreamEvent::interprocess(user.gpu, stream);
  if (!event) throw LimitError("too many interprocess events are pending");
  user.fence.event_point.store(FencePoint());
  std::ranges::copy(std::bit_cast<std::array<std::uint64_t, 8>>(event->handle()),
                    user.fence.event.begin());
  user.fence.event_point.store(user.sent);
  watch(user, user.sent, std::move(event));
  watcher_.wake();
}

void Fences::watch(FenceUser& user, FencePoint point, std::optional<StreamEvent> event) {
  const std::lock_guard lock(mutex_);
  user.watched = true;
  WatchedFence& watch = watched_[&user];
  if (user.mapping) watch.counter = user.mapping->on_device(&user.fence.passed);
  watch.pending.push_back({point, Clock::now(), std::move(event)});
}

void Fences::forget(const FenceUser& user) noexcept {
  if (!user.watched) return;
  const std::lock_guard lock(mutex_);
  watched_.erase(&user);
}

bool Fences::has_pending() {
  const std::lock_guard lock(mutex_);
  for (const auto& [user, watch] : watched_) {
    for (const PendingFence& pending : watch.pending) {
      if (pending.point.is_from(member_.self()) && !user->fence.has_passed(pending.point) &&
          user->fence.failed.load() == 0) {
        return true;
      }
    }
  }
  return false;
}

// One step of the watcher thread. Returns how long that thread should sleep.
Timeout Fences::poll_all() {
  const bool probe = probes_.due();
  const std::lock_guard lock(mutex_);
  bool polls_events = false;
  for (auto next = watched_.begin(); next != watched_.end();) {
    auto& [user, watch] = *next;
    poll(*user, watch, probe);
    polls_events |= std::ranges::any_of(watch.pending, &std::optional<StreamEvent>::has_value,
                                        &PendingFence::event);
    const bool failed = user->fence.failed.load() != 0;
    if (failed) unblock_streams(*user, watch);
    next = watch.pending.empty() && !failed ? watched_.erase(next) : std::next(next);
  }
  return polls_events ? poll_period : BackgroundThread::idle_period;
}

// Removes the pending points that have passed. With `probe`, it also fails the fence if a point
// never will pass.
void Fences::poll(const FenceUser& user, WatchedFence& watch, bool probe) {
  Fence& fence = user.fence;
  for (PendingFence& pending : watch.pending) {
    if (pending.event && pending.event->has_passed()) {
      pending.event.reset();
      advance(fence, pending.point);
    }
    if (!probe || fence.has_passed(pending.point)) continue;
    bool lost = is_dead(member_, pending.point);
    if (pending.point.is_from(member_.self()) &&
        Clock::now() - pending.since > context_check_delay) {
      pending.since = Clock::now();
      try_in_context(user.gpu, [&](const Driver& calls) {
        lost = is_fatal(calls.query_stream.attempt(private_stream(user.gpu)));
      });
    }
    if (lost && !fence.has_passed(pending.point)) fence.failed.store(1);
  }
  std::erase_if(watch.pending, [&fence](const PendingFence& pending) {
    return !pending.event && fence.has_passed(pending.point);
  });
}

// Raises `passed` of a failed fence, so that waiting streams continue. A live sender's queued write
// can lower `passed` again, so this is repeated until `forget` is called.
void Fences::unblock_streams(const FenceUser& user, WatchedFence& watch) {
  const FencePoint latest = user.fence.latest.load();
  if (watch.unblocked && user.fence.has_passed(latest)) return;
  advance(user.fence, latest);
  watch.unblocked = watch.counter == 0;
  if (watch.unblocked) return;
  // Write the number from a stream as well, in case the device does not notice the host's write.
  try_in_context(user.gpu, [&](const Driver& calls) {
    calls.write_value(private_stream(user.gpu), watch.counter, latest.number(), 0);
    watch.unblocked = true;
  });
}

// Returns this library's own stream on a device, which lasts as long as the process. The device's
// context must be current.
CUstream Fences::private_stream(const Gpu& gpu) {
  static auto* const streams = new std::vector<std::atomic<CUstream>>(gpus().size());
  CUstream stream = (*streams)[gpu.ordinal].load();
  if (stream != nullptr) return stream;
  const CUresult result = driver().create_stream.attempt(&stream, CU_STREAM_NON_BLOCKING);
  // In a broken context, the default stream reports the same error as any other.
  if (is_fatal(result)) return nullptr;
  if (result != CUDA_SUCCESS) driver().create_stream.fail(result);
  (*streams)[gpu.ordinal].store(stream);
  return stream;
}

}  // namespace tensorlease::detail
