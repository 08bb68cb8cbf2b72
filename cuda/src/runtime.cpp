// SPDX-License-Identifier: Apache-2.0
#include "runtime.hpp"

#include <thread>

#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/collect_stats.hpp"

namespace tensorlease::detail {

namespace {

using namespace std::chrono_literals;

constexpr Timeout busy_pace = 1ms;
constexpr std::size_t everything = std::numeric_limits<std::size_t>::max();
// Each call that adds an entry looks at more than one, so the lists stay short without the thread.
constexpr std::size_t a_few = 4;
constexpr std::size_t most_rounds = 16;
constexpr std::uint64_t largest_storage = std::uint64_t{1} << 50;

}  // namespace

Runtime& Runtime::of(Member& member) {
  static_cast<void>(driver());
  if (auto* known = member.device_state<Runtime>()) return *known;
  static constinit std::mutex creating;
  const std::lock_guard lock(creating);
  if (member.device_state<Runtime>() == nullptr) {
    note_device_use(member.region(), member.context().self);
    member.set_device_state(new Runtime(std::static_pointer_cast<DomainState>(member.owner())));
  }
  return *member.device_state<Runtime>();
}

Runtime::Runtime(std::shared_ptr<DomainState> domain)
    : domain_(std::move(domain)),
      windows(member()),
      imports(*domain_),
      exports(*domain_),
      fences(member(), windows),
      round_wanted_(gpus().size()),
      worker_([this] { return step(); }, [this] { delete this; }) {}

Storage Runtime::allocate(const Gpu& gpu, std::uint64_t size, CUstream stream) {
  return produce(gpu, size == 0 ? Loan{} : take_from_pool(gpu, size), size, stream, size != 0);
}

Loan Runtime::take_from_pool(const Gpu& gpu, std::uint64_t size) {
  std::string cause = "no device has that much";
  if (size <= largest_storage) {
    for (const std::size_t budget : {a_few, everything}) {
      release_drained(budget);
      exports.reclaim(budget);
      if (Loan loan = exports.take(gpu, size); loan.block) return loan;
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
      if (Loan loan = exports.take(gpu, size); loan.block) return loan;
    }
  }
  std::size_t free = 0;
  std::size_t total = 0;
  clean_up(gpu, [&](const Driver& calls) { calls.get_free_memory(&free, &total); });
  throw OutOfMemory(cat("cannot allocate ", size, " bytes (", format_bytes(size), ") on device ",
                        gpu.ordinal, ": ", cause, ". ", format_bytes(free), " of its ",
                        format_bytes(total), " is free, and this process's pool has ",
                        format_bytes(exports.pool_bytes(gpu)), ". ",
                        describe_holders(collect_stats(member().region()), true)));
}

Storage Runtime::produce(const Gpu& gpu, Loan loan, std::uint64_t size, CUstream stream,
                         bool outlast) {
  try {
    Storage storage = member().allocate_on_device(device_type, sizeof(Descriptor), size,
                                                  loan.block ? loan.block->ref.number : 0);
    DeviceHold::produce(*StorageAccess::local(storage), gpu, loan, stream, outlast);
    return storage;
  } catch (...) {
    exports.end(std::move(loan));
    throw;
  }
}

std::pair<Storage, std::uint64_t> Runtime::share(CUdeviceptr address, std::uint64_t size,
                                                 CUstream stream,
                                                 const std::shared_ptr<void>& keep_alive,
                                                 cuda::Owner owner) {
  if (auto found = find_listed(address, size); found.first) {
    DeviceHold::of(*StorageAccess::local(found.first)).use_on(stream);
    return found;
  }
  Loan loan = exports.borrow(address, size, keep_alive, owner);
  const Gpu& gpu = loan.block->gpu;
  // What its owner does with it on its own stream after the keep-alive is for the owner to order.
  Storage storage = produce(gpu, std::move(loan), size, stream, false);
  exports.reclaim(a_few);
  return {std::move(storage), 0};
}

Storage Runtime::record_event(const Gpu& gpu, CUstream stream) {
  Storage storage = allocate(gpu, 0, stream);
  DeviceHold::of(*StorageAccess::local(storage)).record();
  return storage;
}

void Runtime::list(const Listing& listing) {
  const std::lock_guard lock(listings_mutex_);
  listings_.emplace(listing.address, listing);
}

void Runtime::unlist(CUdeviceptr address, const DeviceHold* hold) noexcept {
  const std::lock_guard lock(listings_mutex_);
  auto found = listings_.lower_bound(address);
  while (found->second.hold != hold) ++found;
  listings_.erase(found);
}

std::pair<Storage, std::uint64_t> Runtime::find_listed(CUdeviceptr address, std::uint64_t size) {
  const std::lock_guard lock(listings_mutex_);
  for (auto next = listings_.upper_bound(address); next != listings_.begin();) {
    const Listing& listing = (--next)->second;
    if (address - listing.block_base >= listing.block_size) break;
    const std::uint64_t offset = address - listing.address;
    if (offset >= listing.size || size > listing.size - offset) continue;
    if (Storage storage = member().find(listing.storage)) return {std::move(storage), offset};
  }
  return {};
}

std::uint64_t Runtime::request_round(const Gpu& gpu) noexcept {
  const std::lock_guard lock(rounds_mutex_);
  round_wanted_[gpu.ordinal] = true;
  return next_round_;
}

// One mark on a whole context serves every hold that was dropped since the last.
void Runtime::advance_rounds() {
  while (!rounds_.empty() && std::ranges::all_of(rounds_.front().marks, &Mark::has_passed)) {
    rounds_passed_.store(rounds_.front().number);
    rounds_.pop_front();
  }
  std::unique_lock lock(rounds_mutex_);
  if (rounds_.size() == most_rounds || std::ranges::count(round_wanted_, true) == 0) return;
  const std::vector<bool> wanted = std::exchange(round_wanted_, std::vector<bool>(gpus().size()));
  Round round{next_round_++, {}};
  lock.unlock();
  try {
    for (const Gpu& gpu : gpus()) {
      if (!wanted[gpu.ordinal]) continue;
      const Current current(gpu);
      round.marks.push_back(Mark::on_context(gpu));
    }
    rounds_.push_back(std::move(round));
  } catch (const std::exception&) {
    // The next round stands in for this one.
    for (const Gpu& gpu : gpus()) {
      if (wanted[gpu.ordinal]) request_round(gpu);
    }
  }
}

void Runtime::release_when_drained(std::unique_ptr<DeviceHold> hold) noexcept {
  ++unreleased_;
  {
    const std::lock_guard lock(dropped_mutex_);
    dropped_.push_back(std::move(hold));
  }
  active_.store(true);
  // Polling an event costs driver calls, which the thread makes for many holds at once.
  if (fences.use_counters()) release_drained(a_few);
  worker_.rouse();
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
    // It owns nothing that is slow to destroy: imports and windows stay in their caches.
    hold->release();
    hold.reset();
    --unreleased_;
  }
  return unreleased_.load() == 0;
}

bool Runtime::tidy(bool all_idle) {
  exports.reclaim(everything);
  imports.evict(all_idle);
  windows.evict(all_idle);
  fences.evict(all_idle);
  return exports.retire(all_idle);
}

bool Runtime::collect(Timeout timeout) {
  for (Deadline deadline(timeout);; sleep_for(busy_pace)) {
    const Uninterruptible takes_locks;
    reap_dead_members(member().region());
    const bool released = release_drained(everything);
    if (tidy(true) && released && !imports.is_changing() && !windows.is_changing()) return true;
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
  advance_rounds();
  const bool released = release_drained(everything);
  const bool was_active = active_.exchange(false);
  if (tidying_.due()) {
    const bool unowned = domain_.use_count() == 1;
    tidy(unowned);
    if (sweeps_.due() && !domain_->is_serving()) domain_->sweep();
    if (unowned && unreleased_.load() == 0 && (!exports.needs_this_process() || is_alone())) {
      // No handle can appear under the gate. One that came and went since has set `active_`.
      const ForkGate gate;
      if (domain_.use_count() == 1 && !active_.load() && DomainState::unlist_if_last(domain_)) {
        return std::nullopt;
      }
    }
  }
  return released && !was_active ? Worker::slow_pace : busy_pace;
}

}  // namespace tensorlease::detail
