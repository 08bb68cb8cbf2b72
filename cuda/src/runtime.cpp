// SPDX-License-Identifier: Apache-2.0
// Makes device storages, releases dropped holds, and runs the step of the runtime's thread.
#include "runtime.hpp"

#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/collect_stats.hpp"

namespace tensorlease::detail {

namespace {

using namespace std::chrono_literals;

constexpr Timeout busy_period = 1ms;
constexpr std::size_t unlimited_budget = std::numeric_limits<std::size_t>::max();
// A call that adds an entry to a list also checks this many entries, so that the list stays short
// even if the runtime's thread falls behind.
constexpr std::size_t small_budget = 4;
constexpr std::uint64_t max_storage_size = std::uint64_t{1} << 50;

}  // namespace

Runtime& Runtime::of(Member& member) {
  static_cast<void>(driver());
  if (auto* known = member.device_state<Runtime>()) return *known;
  static constinit std::mutex creating;
  const std::lock_guard lock(creating);
  if (member.device_state<Runtime>() == nullptr) {
    note_device_use(member.region(), member.context().self);
    member.set_device_state(new Runtime(DomainState::owner_of(member)));
  }
  return *member.device_state<Runtime>();
}

Runtime::Runtime(std::shared_ptr<DomainState> domain)
    : domain_(std::move(domain)),
      pins(member()),
      imports(*domain_),
      exports(*domain_),
      fences(member(), pins),
      thread_([this] { return step(); }, [this] { delete this; }) {}

Storage Runtime::allocate(const Gpu& gpu, std::uint64_t size, CUstream stream) {
  return produce(gpu, size == 0 ? BlockSlice{} : take_from_pool(gpu, size), size, stream,
                 size != 0);
}

BlockSlice Runtime::take_from_pool(const Gpu& gpu, std::uint64_t size) {
  std::string cause = "no device has that much";
  if (size <= max_storage_size) {
    for (const std::size_t budget : {small_budget, unlimited_budget}) {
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
      collect(1s);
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

void Runtime::release_when_drained(std::unique_ptr<DeviceHold> hold) noexcept {
  ++unreleased_;
  {
    const std::lock_guard lock(dropped_mutex_);
    dropped_.push_back(std::move(hold));
  }
  active_.store(true);
  // Polling events costs driver calls, so without counters it is left to the runtime's thread.
  if (fences.use_counters()) release_drained(small_budget);
  thread_.wake();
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

bool Runtime::free_idle(bool all_idle) {
  exports.reclaim(unlimited_budget);
  imports.evict(all_idle);
  pins.evict(all_idle);
  fences.evict(all_idle);
  return exports.free_idle_blocks(all_idle);
}

bool Runtime::collect(Timeout timeout) {
  for (Deadline deadline(timeout);; sleep_for(busy_period)) {
    const Uninterruptible takes_locks;
    reap_dead_members(member().region());
    const bool released = release_drained(unlimited_budget);
    if (free_idle(true) && released && !imports.is_busy() && !pins.is_busy()) return true;
    if (deadline.passed()) return false;
  }
}

bool Runtime::is_alone() const noexcept {
  const Region& region = member().region();
  for (std::uint32_t id = 0; id < region.header->members_used.load(); ++id) {
    if (id != member().self().id() && member_with_id(region, id)) return false;
  }
  return true;
}

std::optional<Timeout> Runtime::step() {
  context_events.advance();
  const bool released = release_drained(unlimited_budget);
  const bool was_active = active_.exchange(false);
  if (cleanups_.due()) {
    const bool unowned = DomainState::is_last(domain_);
    free_idle(unowned);
    if (sweeps_.due() && !domain_->is_serving()) domain_->sweep();
    if (unowned && unreleased_.load() == 0 && (!exports.needs_this_process() || is_alone())) {
      // No handle can appear while the gate is closed. A handle that came and went since the checks
      // above has set `active_` if it left a hold behind.
      const ForkGate gate;
      if (DomainState::is_last(domain_) && !active_.load() &&
          DomainState::unlist_if_last(domain_)) {
        return std::nullopt;
      }
    }
  }
  return released && !was_active ? BackgroundThread::idle_period : busy_period;
}

}  // namespace tensorlease::detail
