// SPDX-License-Identifier: Apache-2.0
// Makes device storages, releases dropped holds, and runs the steps of the runtime's threads.
#include "runtime.hpp"

#include "driver/captures.hpp"
#include "ordering/context_events.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/collect_stats.hpp"

namespace tensorlease::detail {

namespace {

using namespace std::chrono_literals;

constexpr Timeout busy_period = 1ms;
// After a large drop, the releaser takes this many steps at the quick period.
constexpr int quick_steps = 5;
constexpr Timeout quick_period = 50us;
constexpr std::size_t unlimited_budget = std::numeric_limits<std::size_t>::max();
// A call that adds an entry to a list also checks this many entries, so that the list stays short
// even if the runtime's threads fall behind.
constexpr std::size_t small_budget = 4;
constexpr std::uint64_t max_storage_size = std::uint64_t{1} << 50;

// The fork gate guards this list, which is never destroyed.
constinit std::vector<Runtime*>* runtimes = nullptr;

// Reaps the dead members, and returns whether one of them has to wait out its quarantine first.
bool reap_and_find_quarantined(const Region& region) noexcept {
  bool found = false;
  for (std::uint32_t id = 0; id < region.header->members_used.load(); ++id) {
    const HoldWord member = member_with_id(region, id);
    found |= member && reap_if_dead(region, member) && !is_reaped(region, member);
  }
  return found;
}

}  // namespace

Runtime& Runtime::of(Member& member) {
  static_cast<void>(driver());
  if (auto* known = member.device_state<Runtime>()) return *known;
  static constinit std::mutex creating;
  const std::lock_guard lock(creating);
  if (member.device_state<Runtime>() == nullptr) {
    note_device_use(member.region(), member.context().self);
    ContextEvents::get();
    auto* made = new Runtime(DomainState::owner_of(member));
    member.set_device_state(made);
    const ForkGate gate;
    if (runtimes == nullptr) runtimes = new std::vector<Runtime*>;
    runtimes->push_back(made);
  }
  return *member.device_state<Runtime>();
}

std::vector<Domain> Runtime::domains() {
  std::vector<Domain> handles;
  const ForkGate gate;
  if (runtimes == nullptr || is_forked_from_cuda() || is_exiting()) return handles;
  handles.reserve(runtimes->size());
  for (const Runtime* runtime : *runtimes)
    handles.push_back(DomainState::handle_to(runtime->domain_));
  return handles;
}

Runtime::Runtime(std::shared_ptr<DomainState> domain)
    : domain_(std::move(domain)),
      pins(member()),
      imports(*domain_),
      exports(*domain_),
      fences(member(), pins, [this] { releaser_.wake(); }),
      releaser_(BackgroundThread::Calls::driver, [this] { return release_step(); }),
      reclaimer_(
          BackgroundThread::Calls::driver, [this] { return reclaim_step(); },
          [this] { delete this; }) {}

Storage Runtime::allocate(const Gpu& gpu, std::uint64_t size, CUstream stream) {
  return produce(gpu, size == 0 ? BlockSlice{} : take_from_pool(gpu, size), size, stream,
                 size != 0);
}

BlockSlice Runtime::take_from_pool(const Gpu& gpu, std::uint64_t size) {
  std::string cause = "no device has that much";
  if (size <= max_storage_size) {
    for (const std::size_t budget : {small_budget, unlimited_budget}) {
      if (budget == unlimited_budget) ContextEvents::get().poll();
      release_drained(budget);
      exports.reclaim(budget);
      if (BlockSlice slice = exports.take(gpu, size); slice.block) return slice;
    }
    for (bool collected = false;; collected = true) {
      try {
        return exports.grow(gpu, size);
      } catch (const OutOfMemory& error) {
        cause = error.what();
      } catch (const LimitError&) {
        if (collected) throw;
      }
      if (collected) break;
      give_back_device_memory(Urgency::out_of_memory);
      if (BlockSlice slice = exports.take(gpu, size); slice.block) return slice;
    }
  }
  std::size_t free = 0;
  std::size_t total = 0;
  try_in_context(gpu, [&](const Driver& calls) { calls.get_free_memory(&free, &total); });
  throw OutOfMemory(cat("cannot allocate ", size, " bytes (", format_bytes(size), ") on device ",
                        gpu.ordinal, ": ", cause, ". ", format_bytes(free), " of its ",
                        format_bytes(total), " is free, and this process's pool has ",
                        format_bytes(exports.pool_bytes(gpu)), ". ",
                        describe_holders(collect_stats(member().region()), true)));
}

Storage Runtime::produce(const Gpu& gpu, BlockSlice slice, std::uint64_t size, CUstream stream,
                         bool delays_release) {
  // The slice is left here only if no storage could be made to take it.
  const Finally release_unused([&] {
    if (slice.block) exports.release(std::move(slice));
  });
  Storage storage = member().allocate_on_device(device_type, sizeof(DeviceStorageRecord), size,
                                                slice.block ? slice.block->ref.number : 0);
  DeviceHold::produce(*StorageAccess::local(storage), gpu, slice, stream, delays_release);
  return storage;
}

std::pair<Storage, std::uint64_t> Runtime::share(CUdeviceptr address, std::uint64_t size,
                                                 CUstream stream,
                                                 const std::shared_ptr<void>& keep_alive,
                                                 cuda::Owner owner) {
  if (auto found = addresses.find(member(), address, size); found.first) {
    DeviceHold::of(*StorageAccess::local(found.first)).use_on(stream);
    return found;
  }
  BlockSlice slice = exports.export_foreign(address, size, keep_alive, owner);
  const Gpu& gpu = slice.block->gpu;
  // The release need not wait for `stream`: the memory's owner must itself order any reuse after
  // the work on its own stream.
  Storage storage = produce(gpu, std::move(slice), size, stream, false);
  exports.reclaim(small_budget);
  return {std::move(storage), 0};
}

// NOLINTNEXTLINE(bugprone-exception-escape): the driver was loaded when the runtime was made
void Runtime::release_when_drained(std::unique_ptr<DeviceHold> hold) noexcept {
  const bool is_large = hold->is_large_import();
  ++unreleased_;
  {
    const std::lock_guard lock(dropped_mutex_);
    dropped_.push_back(std::move(hold));
  }
  ++drops_;
  // Polling events costs driver calls, so without counters it is left to the releaser.
  if (fences.use_counters()) release_drained(small_budget);
  if (is_large) {
    quick_steps_left_.store(quick_steps);
    releaser_.wake_at_once();
  } else {
    releaser_.wake();
  }
  if (ContextEvents::needs_synchronizing()) reclaimer_.wake();
}

void Runtime::abandon(std::unique_ptr<DeviceHold> hold) noexcept {
  ++unreleased_;
  const std::lock_guard lock(dropped_mutex_);
  abandoned_.push_back(std::move(hold));
}

bool Runtime::release_drained(std::size_t budget) {
  const std::lock_guard lock(dropped_mutex_);
  for (budget = std::min(budget, dropped_.size()); budget > 0; --budget) {
    std::unique_ptr<DeviceHold> hold = std::move(dropped_.front());
    dropped_.pop_front();
    if (!hold->is_drained()) {
      dropped_.push_back(std::move(hold));
      continue;
    }
    // Destroying the hold under the mutex is quick, since its imports and pins stay in their
    // caches.
    hold->release();
    hold.reset();
    --unreleased_;
  }
  return unreleased_.load() == 0;
}

bool Runtime::poll_and_release() {
  const Clock::time_point polled = Clock::now();
  ContextEvents::get().poll();
  if (release_drained(unlimited_budget)) return true;
  const std::lock_guard lock(dropped_mutex_);
  for (const std::unique_ptr<DeviceHold>& hold : dropped_) hold->note_still_busy(polled);
  return false;
}

bool Runtime::free_idle(Clock::time_point since) {
  exports.reclaim(unlimited_budget);
  exports.request_all_idle();
  imports.evict_idle();
  fences.close_idle_events();
  return exports.free_closed_blocks(since) && !imports.is_busy();
}

bool Runtime::collect(Timeout timeout) {
  Deadline deadline(timeout);
  exports.await_drops(DropStage::released, std::min(deadline.left(), peer_delay), false);
  for (;; sleep_for(busy_period)) {
    const Uninterruptible takes_locks;
    reap_dead_members(member().region());
    const bool released = poll_and_release();
    pins.evict_idle();
    if (free_idle() && released && !pins.is_busy()) return true;
    if (deadline.passed()) return false;
  }
}

void Runtime::reclaim_before_allocating(std::uint64_t size) {
  // Only for this much memory is it worth delaying the allocation.
  constexpr std::uint64_t huge_size = std::uint64_t{64} << 20;
  // The time that is spent here grows with the size, as the time of the kernel that follows does.
  const std::size_t budget = std::min<std::uint64_t>(small_budget + size / large_size, 64);
  if (size >= huge_size) exports.await_drops(DropStage::polled, 5ms, true, huge_size);
  if (fences.use_counters()) release_drained(small_budget);
  exports.reclaim(budget);
}

void Runtime::give_back(Urgency urgency) {
  // During a capture, dropped tensors are not released, however long the wait.
  const bool waits_for_gpus = urgency == Urgency::out_of_memory && !is_capture_announced();
  const Timeout timeout = waits_for_gpus ? gpu_delay : peer_delay;
  const Clock::time_point start = Clock::now();
  exports.await_drops(waits_for_gpus ? DropStage::released : DropStage::polled, timeout, true);
  poll_and_release();
  if (urgency == Urgency::keep_alives) return exports.reclaim(unlimited_budget);
  for (Deadline deadline(timeout);; sleep_for(busy_period)) {
    const Uninterruptible takes_locks;
    const bool in_quarantine = reap_and_find_quarantined(member().region());
    const bool released = (poll_and_release() && !in_quarantine) || !waits_for_gpus;
    if ((free_idle(start - timeout) && released) || deadline.passed()) return;
  }
}

bool Runtime::is_alone() const noexcept {
  const Region& region = member().region();
  for (std::uint32_t id = 0; id < region.header->members_used.load(); ++id) {
    if (id != member().self().id() && member_with_id(region, id)) return false;
  }
  return true;
}

Timeout Runtime::release_step() {
  const Timeout next_poll = fences.poll();
  const bool released = poll_and_release();
  const std::uint64_t drops = drops_.load();
  const bool is_idle = std::exchange(drops_at_last_step_, drops) == drops && released;
  if (sweeps_.due() && !domain_->is_serving()) domain_->sweep();
  if (!released && quick_steps_left_.load() > 0) {
    --quick_steps_left_;
    return quick_period;
  }
  return std::min(next_poll, is_idle ? BackgroundThread::idle_period : busy_period);
}

std::optional<Timeout> Runtime::reclaim_step() {
  const CaptureExclusion no_capture;
  if (!no_capture) return BackgroundThread::idle_period;
  if (ContextEvents::needs_synchronizing()) ContextEvents::get().synchronize();
  if (DomainState::is_last(domain_)) {
    free_idle();
    pins.evict_idle();
    if (leave_if_unneeded()) return std::nullopt;
  } else {
    exports.reclaim(unlimited_budget);
    exports.request_for_owners();
    imports.evict_unwanted();
    exports.free_closed_blocks();
  }
  return BackgroundThread::idle_period;
}

bool Runtime::leave_if_unneeded() {
  const std::uint64_t drops = drops_.load();
  if (unreleased_.load() != 0 || (exports.needs_this_process() && !is_alone())) return false;
  // No handle can appear while the gate is closed. A handle that came and went since the checks
  // above has raised `drops_` if it left a hold behind.
  const ForkGate gate;
  if (!DomainState::is_last(domain_) || drops_.load() != drops ||
      !DomainState::unlist_if_last(domain_)) {
    return false;
  }
  std::erase(*runtimes, this);
  return true;
}

}  // namespace tensorlease::detail
