// SPDX-License-Identifier: Apache-2.0
#include "ordering/fences.hpp"

#include <bit>
#include <cstdlib>
#include <thread>

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

using namespace std::chrono_literals;

constexpr Timeout poll_period = 50us;
// A fence of this process that takes longer is a reason to ask whether its context is broken.
constexpr Timeout suspicious = 200ms;
constexpr Timeout longest_exit = 5s;

// Held from taking a number until its write is queued. One for the process, since domains can share
// a stream, and streams can wait for one another.
constinit std::mutex adding;

void advance(Fence& fence, FencePoint point) noexcept {
  for (std::uint32_t seen = fence.passed.load();
       static_cast<std::int32_t>(seen - point.number()) < 0;) {
    if (fence.passed.compare_exchange_weak(seen, point.number())) break;
  }
}

// A process that exits takes its queued work with it, so it first lets its fences pass.
struct Exit {
  static Exit& get() {
    static Exit* const state = [] {
      std::atexit(wait);
      return new Exit;
    }();
    return *state;
  }
  static void wait() {
    if (is_forked_from_cuda()) return;
    const std::lock_guard lock(get().mutex);
    for (Deadline deadline(longest_exit);
         std::ranges::any_of(get().all, &Fences::has_pending) && !deadline.passed();) {
      std::this_thread::sleep_for(poll_period);
    }
  }

  std::mutex mutex;
  std::vector<Fences*> all;
};

}  // namespace

class Fences::OpenEvent {
 public:
  OpenEvent(const Gpu& gpu, const CUipcEventHandle& handle) : gpu_(gpu) {
    driver().open_event(&event_, handle);
  }
  ~OpenEvent() {
    clean_up(gpu_, [this](const Driver& calls) { calls.destroy_event.insist(event_); });
  }
  OpenEvent(const OpenEvent&) = delete;
  OpenEvent& operator=(const OpenEvent&) = delete;

  [[nodiscard]] bool is_complete() const {
    return driver().query_event.attempt(event_) == CUDA_SUCCESS;
  }

 private:
  const Gpu& gpu_;
  CUevent event_ = nullptr;
};

Fences::Fences(Member& member, Windows& windows)
    : member_(member),
      windows_(windows),
      use_counters_(counters_are_allowed()),
      watcher_([this] { return look(); }) {
  const std::lock_guard lock(Exit::get().mutex);
  Exit::get().all.push_back(this);
}

Fences::~Fences() {
  const std::lock_guard lock(Exit::get().mutex);
  std::erase(Exit::get().all, this);
}

// Where streams find `passed`, or 0 if they cannot.
CUdeviceptr Fences::counter_of(FenceUser& user) {
  if (!user.window && use_counters_.load()) {
    try {
      user.window = windows_.over(user.gpu, &user.fence.passed, sizeof user.fence.passed);
    } catch (const DeviceError&) {
      use_counters_.store(false);
    }
  }
  return user.window ? user.window->on_device(&user.fence.passed) : 0;
}

bool Fences::is_dead(FencePoint point) const noexcept {
  if (point.is_from(member_.self())) return false;
  const HoldWord sender = member_with_id(member_.region(), point.sender_id());
  return !sender || !point.is_from(sender) || reap_if_dead(member_.region(), sender);
}

bool Fences::has_passed(Fence& fence, FencePoint point) const {
  // The sender may pass its fence and then end, hence the second look.
  if (!fence.has_passed(point) && is_dead(point) && !fence.has_passed(point)) fence.failed.store(1);
  // A rescue sets `failed` first, so this reads it last.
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
  if (const CUdeviceptr counter = counter_of(user); counter != 0) {
    watch(user, point);
    const Current current(user.gpu);
    // `point` may depend on a fence that another thread is adding, whose write must go first.
    adding.lock();
    adding.unlock();
    const CUresult result =
        driver().wait_value.attempt(stream, counter, point.number(), CU_STREAM_WAIT_VALUE_GEQ);
    if (result == CUDA_SUCCESS) return true;
    if (result != CUDA_ERROR_NOT_SUPPORTED) driver().wait_value.fail(result);
    use_counters_.store(false);
  }
  if (const Timeout patience = member_.context().lock_timeout;
      !wait(user.fence, &user.gpu, point, patience)) {
    throw TimeoutError(cat("waited ", format_duration(patience.count()), " for the GPU work of ",
                           describe_member(member_.region(), point.sender_id())));
  }
  return false;
}

bool Fences::wait(Fence& fence, const Gpu* gpu, FencePoint point, Timeout timeout) {
  for (PeerDeadline deadline(timeout); !has_passed(fence, point);) {
    // The event of a dead process may seem complete.
    if (gpu != nullptr && event_is_complete(fence, *gpu, point) && !is_dead(point)) {
      advance(fence, point);
      continue;
    }
    if (deadline.passed()) return false;
    sleep_for(poll_period);
  }
  return true;
}

// If the event has been reused meanwhile, the answer is about later work, but `point` has passed.
bool Fences::event_is_complete(const Fence& fence, const Gpu& gpu, FencePoint point) {
  if (point.is_from(member_.self()) || fence.event_point.load() != point) return false;
  std::array<std::uint64_t, 8> handle{};
  std::ranges::copy(fence.event, handle.begin());
  if (fence.event_point.load() != point) return false;
  try {
    const Current current(gpu);
    const auto open = [&] {
      return std::make_shared<OpenEvent>(gpu, std::bit_cast<CUipcEventHandle>(handle));
    };
    const HoldWord sender = member_with_id(member_.region(), point.sender_id());
    return events_.get({sender.bits(), handle}, open)->is_complete();
  } catch (const DeviceError&) {
    return false;  // the sender still writes `passed`
  }
}

bool Fences::add(FenceUser& user, CUstream stream, FencePoint latest) {
  const CUdeviceptr counter = counter_of(user);
  const Current current(user.gpu);
  const FencePoint mine(member_.self(), latest.number() + 1);
  const std::lock_guard lock(adding);
  if (!user.fence.latest.compare_exchange_strong(latest, mine)) return false;
  critical_window();
  user.sent = mine;
  try {
    signal(user, stream, counter);
  } catch (...) {
    // Others may be waiting for this number already, so it must pass or fail.
    if (!driver().synchronize_stream.insist(stream)) {
      user.fence.failed.store(1);
      throw;
    }
    advance(user.fence, mine);
  }
  return true;
}

void Fences::signal(FenceUser& user, CUstream stream, CUdeviceptr counter) {
  if (counter != 0 &&
      driver().write_value.attempt(stream, counter, user.sent.number(), 0) == CUDA_SUCCESS) {
    return watch(user, user.sent);
  }
  std::optional<Mark> event = Mark::for_others(user.gpu, stream);
  if (!event) throw LimitError("too many interprocess events are pending");
  user.fence.event_point.store(FencePoint());
  std::ranges::copy(std::bit_cast<std::array<std::uint64_t, 8>>(event->handle()),
                    user.fence.event.begin());
  user.fence.event_point.store(user.sent);
  watch(user, user.sent, std::move(event));
  watcher_.rouse();
}

void Fences::watch(FenceUser& user, FencePoint point, std::optional<Mark> event) {
  const std::lock_guard lock(mutex_);
  user.watched = true;
  Watch& watch = watches_[&user];
  watch.fence = &user.fence;
  watch.gpu = &user.gpu;
  if (user.window) watch.counter = user.window->on_device(&user.fence.passed);
  watch.duties.push_back({point, Clock::now(), std::move(event)});
}

void Fences::forget(const FenceUser& user) noexcept {
  if (!user.watched) return;
  const std::lock_guard lock(mutex_);
  watches_.erase(&user);
}

bool Fences::has_pending() {
  const std::lock_guard lock(mutex_);
  for (const auto& [user, watch] : watches_) {
    for (const Duty& duty : watch.duties) {
      if (duty.point.is_from(member_.self()) && !watch.fence->has_passed(duty.point) &&
          watch.fence->failed.load() == 0) {
        return true;
      }
    }
  }
  return false;
}

void Fences::evict(bool all_idle) { events_.evict(all_idle ? 0s : 2s); }

Timeout Fences::look() {
  const bool probe = probes_.due();
  const std::lock_guard lock(mutex_);
  bool polls_events = false;
  for (auto next = watches_.begin(); next != watches_.end();) {
    Watch& watch = next->second;
    judge(watch, probe);
    polls_events |=
        std::ranges::any_of(watch.duties, &std::optional<Mark>::has_value, &Duty::event);
    const bool failed = watch.fence->failed.load() != 0;
    if (failed) rescue(watch);
    next = watch.duties.empty() && !failed ? watches_.erase(next) : std::next(next);
  }
  return polls_events ? poll_period : Worker::slow_pace;
}

// Strikes off the duties that are done, and fails the fence if one never will be.
void Fences::judge(Watch& watch, bool probe) {
  Fence& fence = *watch.fence;
  for (Duty& duty : watch.duties) {
    if (duty.event && duty.event->has_passed()) {
      duty.event.reset();
      advance(fence, duty.point);
    }
    if (!probe || fence.has_passed(duty.point)) continue;
    bool lost = is_dead(duty.point);
    if (duty.point.is_from(member_.self()) && Clock::now() - duty.since > suspicious) {
      duty.since = Clock::now();
      clean_up(*watch.gpu, [&](const Driver& calls) {
        lost = is_fatal(calls.query_stream.attempt(own_stream(*watch.gpu)));
      });
    }
    if (lost && !fence.has_passed(duty.point)) fence.failed.store(1);
  }
  std::erase_if(watch.duties,
                [&fence](const Duty& duty) { return !duty.event && fence.has_passed(duty.point); });
}

// A live sender's queued write can set `passed` back, so this goes on until the watch is forgotten.
void Fences::rescue(Watch& watch) {
  const FencePoint latest = watch.fence->latest.load();
  if (watch.rescued && watch.fence->has_passed(latest)) return;
  advance(*watch.fence, latest);
  watch.rescued = watch.counter == 0;
  if (watch.rescued) return;
  // For a device that notices only what streams write.
  clean_up(*watch.gpu, [&](const Driver& calls) {
    calls.write_value(own_stream(*watch.gpu), watch.counter, latest.number(), 0);
    watch.rescued = true;
  });
}

// One for each device, which lasts as long as the process. The device's context must be current.
CUstream Fences::own_stream(const Gpu& gpu) {
  static auto* const streams = new std::vector<std::atomic<CUstream>>(gpus().size());
  CUstream stream = (*streams)[gpu.ordinal].load();
  if (stream != nullptr) return stream;
  const CUresult result = driver().create_stream.attempt(&stream, CU_STREAM_NON_BLOCKING);
  // In a broken context, any stream gives the same error.
  if (is_fatal(result)) return nullptr;
  if (result != CUDA_SUCCESS) driver().create_stream.fail(result);
  (*streams)[gpu.ordinal].store(stream);
  return stream;
}

}  // namespace tensorlease::detail
