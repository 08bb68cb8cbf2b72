// SPDX-License-Identifier: Apache-2.0
// The fence protocol.
#include "ordering/fences.hpp"

#include <bit>
#include <cstdlib>
#include <thread>

#include "driver/captures.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/cuda/internal_calls.hpp"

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

// Every `Fences` object of the process, and the mutex that guards the list. It is never destroyed.
constinit std::mutex instances_mutex;
std::vector<Fences*>& instances() {
  static auto* const all = new std::vector<Fences*>;
  return *all;
}

// Exiting discards a process's queued work, so this handler first waits for the process's points.
void wait_at_exit() {
  for (Deadline deadline(max_exit_wait); has_pending_sends() && !deadline.passed();) {
    std::this_thread::sleep_for(poll_period);
  }
}

// Asks a stream of this library's own, since the program may be capturing or have destroyed the
// others.
bool is_context_broken(const Gpu& gpu) {
  static auto* const streams = new std::vector<std::atomic<CUstream>>(gpus().size());
  CUresult result = CUDA_SUCCESS;
  try_in_context(gpu, [&](const Driver& calls) {
    CUstream stream = (*streams)[gpu.ordinal].load();
    if (stream == nullptr) result = calls.create_stream.attempt(&stream, CU_STREAM_NON_BLOCKING);
    if (result != CUDA_SUCCESS) return;
    (*streams)[gpu.ordinal].store(stream);
    result = calls.query_stream.attempt(stream);
  });
  return is_fatal(result);
}

}  // namespace

bool has_pending_sends() {
  if (is_forked_from_cuda()) return false;
  const std::lock_guard lock(instances_mutex);
  return std::ranges::any_of(instances(), &Fences::has_pending);
}

Fences::Fences(Member& member, PinCache& pins, std::function<void()> start_polling)
    : member_(member),
      pins_(pins),
      start_polling_(std::move(start_polling)),
      counters_allowed_(counters_are_allowed()),
      watcher_(member) {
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
  if (!user.mapping && counters_allowed_.load() &&
      (!cannot_register_.load() || registration_retries_.due())) {
    user.mapping = pins_.try_pin(user.gpu, &user.fence.passed, sizeof user.fence.passed);
    cannot_register_.store(!user.mapping);
  }
  return user.mapping ? user.mapping->on_device(&user.fence.passed) : 0;
}

bool Fences::has_passed(Fence& fence, FencePoint point) const {
  fail_if_sender_died(member_, fence, point);
  // `failed` is set before a watcher raises `passed`, so it must be read after `passed`.
  const bool passed = fence.has_passed(point);
  if (fence.failed.load() != 0) {
    throw ProducerGone(
        "a process that sent it died or failed before its work on it was done, so its elements "
        "cannot be trusted");
  }
  return passed;
}

// Returns false if the host has to do the waiting.
bool Fences::queue_wait(FenceUser& user, CUstream stream, FencePoint point) {
  const CUdeviceptr counter = counter_address(user);
  if (counter == 0) return false;
  const CurrentContext context(user.gpu);
  // `point` may depend on a point that another thread is adding, whose write must be queued first.
  add_mutex.lock();
  add_mutex.unlock();
  // A point with an event passes only by a driver call, which a waiting stream could hold up.
  if (polls_events_.load() || is_capturing(stream)) return false;
  user.has_waited = true;
  watcher_.watch(&user, user.fence, point);
  if (!driver().wait_value.fails_with(CUDA_ERROR_NOT_SUPPORTED, stream, counter, point.number(),
                                      CU_STREAM_WAIT_VALUE_GEQ)) {
    return true;
  }
  counters_allowed_.store(false);
  return false;
}

bool Fences::order(FenceUser& user, CUstream stream, FencePoint point) {
  if (has_passed(user.fence, point)) return false;
  if (queue_wait(user, stream, point)) return true;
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
    if (event_is_complete(fence, gpu, point) && !has_sender_died(member_, point)) {
      fence.advance_to(point);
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
  const CurrentContext context(user.gpu);
  const FencePoint mine(member_.self(), latest.number() + 1);
  const std::lock_guard lock(add_mutex);
  if (!user.fence.latest.compare_exchange_strong(latest, mine)) return false;
  critical_window();
  user.sent = mine;
  try {
    signal(user, stream, counter);
  } catch (...) {
    // Other streams may already be waiting for this number, so the point must either pass or fail.
    bool passed = false;
    try_in_context(user.gpu,
                   [&](const Driver& calls) { passed = calls.synchronize_stream.retry(stream); });
    if (!passed) {
      user.fence.failed.store(1);
      throw;
    }
    user.fence.advance_to(mine);
  }
  return true;
}

// Arranges for `passed` to reach the point that was just added, after the work on `stream`.
void Fences::signal(FenceUser& user, CUstream stream, CUdeviceptr counter) {
  if (counter != 0 &&
      driver().write_value.attempt(stream, counter, user.sent.number(), 0) == CUDA_SUCCESS) {
    return note_sent(user, std::nullopt);
  }
  std::optional<StreamEvent> event = StreamEvent::interprocess(user.gpu, stream);
  if (!event) throw LimitError("too many interprocess events are pending");
  user.fence.event_point.store(FencePoint());
  std::ranges::copy(std::bit_cast<std::array<std::uint64_t, 8>>(event->handle()),
                    user.fence.event.begin());
  user.fence.event_point.store(user.sent);
  note_sent(user, std::move(event));
  start_polling_();
}

void Fences::note_sent(const FenceUser& user, std::optional<StreamEvent> event) {
  const std::lock_guard lock(mutex_);
  if (event) polls_events_.store(true);
  sent_[&user].push_back({user.sent, Clock::now(), std::move(event)});
}

void Fences::forget(const FenceUser& user) noexcept {
  if (user.has_waited) watcher_.forget(&user);
  if (user.sent == FencePoint()) return;
  const std::lock_guard lock(mutex_);
  sent_.erase(&user);
}

bool Fences::has_pending() {
  const std::lock_guard lock(mutex_);
  for (const auto& [user, points] : sent_) {
    for (const SentPoint& sent : points) {
      if (!user->fence.has_passed(sent.point) && user->fence.failed.load() == 0) return true;
    }
  }
  return false;
}

Timeout Fences::poll() {
  if (!polls_events_.load() && !counter_polls_.due()) return BackgroundThread::idle_period;
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  std::vector<std::optional<bool>> is_broken(gpus().size());
  bool has_events = false;
  for (auto next = sent_.begin(); next != sent_.end();) {
    auto& [user, points] = *next;
    Fence& fence = user->fence;
    for (SentPoint& sent : points) {
      if (sent.event && sent.event->has_passed()) {
        sent.event.reset();
        fence.advance_to(sent.point);
      }
      has_events |= sent.event.has_value();
      if (fence.has_passed(sent.point) || now - sent.since < context_check_delay) continue;
      sent.since = now;
      std::optional<bool>& broken = is_broken[user->gpu.ordinal];
      if (!broken) broken = is_context_broken(user->gpu);
      if (*broken && !fence.has_passed(sent.point)) fence.failed.store(1);
    }
    std::erase_if(points, [&fence](const SentPoint& sent) {
      return !sent.event && fence.has_passed(sent.point);
    });
    next = points.empty() ? sent_.erase(next) : std::next(next);
  }
  polls_events_.store(has_events);
  return has_events ? poll_period : BackgroundThread::idle_period;
}

}  // namespace tensorlease::detail
