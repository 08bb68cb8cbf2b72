// SPDX-License-Identifier: Apache-2.0
// A member's allocation and tracking of storages, and what happens to its holds in a fork.
#include "tensorlease/core/member.hpp"

#include <algorithm>
#include <bit>

#include "guard/guarded_holds.hpp"
#include "guard/poison.hpp"
#include "memory/allocator.hpp"
#include "memory/headroom.hpp"
#include "memory/registry.hpp"
#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/core/guard.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// If the lock's holder is stopped, a later sweep ends the named object. This function and
// `make_room_for` are out of line, so that the hot paths that rarely call them stay short.
[[gnu::noinline]] void end_object_if_unheld(const Context& context,
                                            std::uint32_t control) noexcept {
  ignore_errors([&] {
    const Uninterruptible cannot_throw;
    Transaction transaction(context);
    collect_slot(transaction, control);
  });
}

}  // namespace

Member::Member(Fd file, bool is_new, Timeout lock_timeout, const ObjectHooks& hooks)
    : region_(std::move(file)),
      lock_timeout_(lock_timeout),
      hooks_(hooks),
      allocator_(std::make_unique<Allocator>(region_, hooks_)) {
  const ForkGate gate;
  liveness_ = std::make_unique<LivenessLock>(region_);
  liveness_->bind_to_process();
  self_ = liveness_->word();
  if (is_new) format_registry(context());
  observe_forks();
}

Member::~Member() {
  ignore_forks();
  if (liveness_) liveness_->leave();
}

[[gnu::always_inline]] inline Storage Member::recycle_or_allocate(const Context& own,
                                                                  std::uint64_t size) {
  if (size <= region_.capacity()) {
    const std::lock_guard lock(mutex_);
    if (const auto entry = limbo_.recycle(own, Footprint(size).bytes)) {
      StorageRecord& record = region_.storages[entry->slot];
      // The last reader may still have the first line, which the caller is about to write.
      prefetch_to_write(region_.heap + record.offset);
      // Writing the same size again would evict the record from the receivers' caches.
      if (record.size != size) record.size.overwrite(size);
      return track_locked({entry->slot, region_.slots[entry->slot].words.data()}, entry->footprint);
    }
  }
  return track(allocator_->allocate(own, size), Footprint(size).bytes);
}

[[gnu::cold, gnu::noinline]] Storage Member::allocate_poisoned(const Context& own,
                                                               std::uint64_t size) {
  Storage storage = recycle_or_allocate(own, size);
  poison(StorageAccess::local(storage)->data, size);
  return storage;
}

Storage Member::allocate(const Context& own, std::uint64_t size) {
  if (region_.is_guarded()) return allocate_poisoned(own, size);
  return recycle_or_allocate(own, size);
}

inline LocalHold*& Member::local_of(std::uint32_t slot) noexcept {
  return (*pages_[slot / slots_per_page])[slot % slots_per_page];
}

// Makes sure that the hold's slot has a page, and that a `LocalHold` is unused. If that throws,
// the hold is released.
[[gnu::noinline]] void Member::make_room_for(Hold hold) {
  const std::size_t page = hold.slot / slots_per_page;
  try {
    pages_.resize(std::max(pages_.size(), page + 1));
    if (!pages_[page]) pages_[page] = std::make_unique<LocalPage>();
    if (first_unused_ == nullptr) first_unused_ = &locals_.emplace_back();
  } catch (...) {
    hold.release();
    throw;
  }
}

Storage Member::track(Hold hold, std::uint64_t footprint) {
  const std::lock_guard lock(mutex_);
  return track_locked(hold, footprint);
}

Storage Member::track_locked(Hold hold, std::uint64_t footprint) {
  const std::size_t page = hold.slot / slots_per_page;
  if (page >= pages_.size() || !pages_[page] || first_unused_ == nullptr) [[unlikely]] {
    make_room_for(hold);
  }

  LocalHold*& known = local_of(hold.slot);
  // Relaxed: the mutex orders the changes to and from zero, and no other change matters here.
  if (known != nullptr) {
    known->handles.fetch_add(1, std::memory_order_relaxed);
    hold.release();
    return StorageAccess::wrap(*known);
  }
  known = std::exchange(first_unused_, first_unused_->next_unused);
  LocalHold& local = *known;
  const StorageRecord& record = region_.storages[hold.slot];
  local.member = this;
  local.hold = hold;
  local.data = record.kind == StorageKind::device ? nullptr : region_.heap + record.offset;
  if (local.data == nullptr) local.device_type = record.device_type;
  local.size = record.size;
  local.generation = generation_of(region_, hold.slot);
  local.footprint = footprint;
  local.handles.store(1, std::memory_order_relaxed);
  if (held_count_++ == 0) keep_alive_ = owner_.lock();
  return StorageAccess::wrap(local);
}

void Member::drop(LocalHold& local) noexcept {
  if (local.is_guarded) [[unlikely]] {
    return drop_guarded(local);
  }
  Member& member = *local.member;
  std::shared_ptr<void> owner;  // This is destroyed last, since it may destroy the member.
  std::uint32_t control = 0;
  {
    std::unique_lock lock(member.mutex_);
    // Acquire and release: pairs with Storage::release in other threads.
    if (local.handles.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
    if (!std::exchange(local.is_inherited, false)) member.local_of(local.hold.slot) = nullptr;
    local.next_unused = std::exchange(member.first_unused_, &local);
    if (--member.held_count_ == 0) owner = std::move(member.keep_alive_);
    if (!member.self_) return;
    // Relaxed: the thread that set the field has dropped a handle since.
    if (local.device_use.load(std::memory_order_relaxed) != nullptr) [[unlikely]] {
      if (!owner) owner = member.keep_alive_;
      return member.defer_release(local, lock);
    }

    const StorageKind kind = member.region_.storages[local.hold.slot].kind;
    if (member.region_.is_guarded() && kind == StorageKind::data) [[unlikely]] {
      if (!owner) owner = member.keep_alive_;
      return member.poison_and_release(local, lock);
    }
    local.hold.release();
    if (kind == StorageKind::data && local.footprint != 0) {
      member.limbo_.remember({local.generation, local.footprint, local.hold.slot});
    }
    // If the last two holders each see the other's hold, neither ends the named object, and a sweep
    // does.
    if (kind != StorageKind::control || !is_unheld(member.region_, local.hold.slot)) return;
    control = local.hold.slot;
    if (!owner) owner = member.keep_alive_;
  }
  end_object_if_unheld({member.region_, member.self_, Timeout{0}}, control);
}

void Member::defer_release(LocalHold& local, std::unique_lock<SpinLock>& lock) noexcept {
  DeviceUse* use = local.device_use.exchange(nullptr);
  const Hold hold = local.hold;
  if (local.footprint != 0) {
    Limbo& limbo = local.data == nullptr ? device_limbo_ : limbo_;
    limbo.remember({local.generation, local.footprint, hold.slot});
  }
  lock.unlock();
  const Uninterruptible cannot_throw;
  use->release_later(hold);
}

// Poisoning a large storage takes too long to keep the lock.
[[gnu::cold, gnu::noinline]] void Member::poison_and_release(
    const LocalHold& local, std::unique_lock<SpinLock>& lock) noexcept {
  const Hold hold = local.hold;
  if (local.footprint != 0) limbo_.remember({local.generation, local.footprint, hold.slot});
  lock.unlock();
  poison_if_last(region_, hold);
  hold.release();
}

Storage Member::allocate_on_device(DeviceType type, std::uint64_t description_size,
                                   std::uint64_t size, std::uint32_t tag) {
  const Context own = context();
  const std::uint64_t footprint = Footprint(description_size).bytes;
  std::unique_lock lock(mutex_);
  const auto entry = device_limbo_.recycle(own, footprint);
  lock.unlock();
  const Hold hold = entry ? Hold{entry->slot, region_.slots[entry->slot].words.data()}
                          : allocator_->allocate(own, description_size);
  StorageRecord& record = region_.storages[hold.slot];
  record.device_type.overwrite(type);
  record.kind.overwrite(StorageKind::device);
  record.size.overwrite(size);
  record.tag.overwrite(tag);
  return track(hold, footprint);
}

Hold Member::allocate_block(std::uint64_t size) {
  const Hold hold = allocator_->allocate(context(), cache_line);
  region_.storages[hold.slot].kind.overwrite(StorageKind::block);
  region_.storages[hold.slot].size.overwrite(size);
  return hold;
}

Storage Member::find(StorageId id) {
  const std::lock_guard lock(mutex_);
  LocalHold* local = local_of(id.slot);
  if (local == nullptr || local->generation != id.generation) return {};
  local->handles.fetch_add(1);
  return StorageAccess::wrap(*local);
}

void LocalHold::check_not_inherited() const {
  if (!is_inherited) return;
  throw DeviceError(
      "this forked process cannot use a GPU tensor that it inherited; send it the tensor, and "
      "start it with spawn or forkserver");
}

std::uint64_t Member::spare_bytes(std::uint64_t size) const {
  // A heap can have millions of small holes, which would take too long to add up under the lock.
  // A small heap counts smaller holes, since the rest of one arena is a large part of that heap.
  const std::uint64_t smallest_hole = std::clamp<std::uint64_t>(
      std::bit_floor(region_.capacity() / 4096), cache_line, smallest_large_size);
  const std::uint64_t free = measure_free_space(context(), smallest_hole).total;
  return std::min({spare_part(free, region_.capacity(), size),
                   spare_part(region_.room_in_backing().value_or(max_capacity),
                              region_.size_of_backing().value_or(0), size),
                   find_spare_memory(size)});
}

void Member::reserve(std::uint64_t size) { allocator_->reserve(context(), size); }

std::uint64_t Member::trim() {
  for (std::size_t type = 0; type < device_states_.size(); ++type) {
    if (device_states_[type].load() == nullptr) continue;
    device_backend(static_cast<DeviceType>(type)).unpin_idle(*this);
  }
  return allocator_->trim(context());
}

void Member::sweep() noexcept {
  if (region_.is_guarded()) install_guard_handler();
  // A member that cannot probe locks must leave the sweep to a member that can.
  if (!liveness_ || region_.fd() < 0) return;
  liveness_->abort_if_lost();
  // After an error, the next sweep tries again.
  ignore_errors([this] { allocator_->sweep({region_, self_, Timeout{0}}); });
}

void Member::throw_not_joined() const {
  throw DomainError(
      cat("this forked process cannot use what it inherited, because it could not be "
          "made a member of the domain: ",
          fork_failure_.data()));
}

void Member::note_fork_failure(const std::exception& error) noexcept {
  fork_failure_ = {};
  std::string_view(error.what()).copy(fork_failure_.data(), fork_failure_.size() - 1);
}

template <typename Visit>
void Member::for_each_held(Visit visit) {
  for (LocalHold& local : locals_) {
    if (local.handles.load(std::memory_order_relaxed) != 0 && !local.is_inherited) visit(local);
  }
}

// The child gets its id and its holds before it exists, because the parent may drop its own holds
// the moment that fork returns. If the fork fails, the child is simply a member that died.
void Member::before_fork() noexcept {
  mutex_.lock();
  region_.set_inherited(true);
  if (!self_) return;
  try {
    child_liveness_ = std::make_unique<LivenessLock>(region_);
    for_each_held([this](LocalHold& local) {
      if (local.data == nullptr) return;
      local.child_word = add_hold(context(), local.hold.slot, child_liveness_->word()).word;
    });
    critical_window();
  } catch (const std::exception& error) {
    child_liveness_.reset();
    note_fork_failure(error);
  }
}

void Member::after_fork_in_parent() noexcept {
  critical_window();
  child_liveness_.reset();
  region_.set_inherited(false);
  mutex_.unlock();
}

void Member::after_fork_in_child() noexcept {
  region_.set_inherited(false);
  region_.own_lock.store(-1);
  if (liveness_) liveness_->forget_mapping();
  liveness_ = std::move(child_liveness_);
  try {
    if (liveness_) liveness_->bind_to_process();
  } catch (const std::exception& error) {
    liveness_.reset();
    note_fork_failure(error);
  }
  if (self_ && !liveness_) {
    // Inherited arrays point straight into the heap, and no hold keeps their bytes for this
    // process.
    region_.make_heap_inaccessible();
    print_error(
        "was forked but could not be made a member of a domain, so touching a shared tensor that "
        "it inherited is a segmentation fault",
        fork_failure_.data());
  }
  self_ = liveness_ ? liveness_->word() : HoldWord();
  for_each_held([this](LocalHold& local) {
    local.hold.word = local.child_word;
    local.footprint = 0;
    local.device_use.store(nullptr);
    if (local.data != nullptr) return;
    static constinit SharedWord unused_word;
    local.hold.word = &unused_word;
    local.is_inherited = true;
    local_of(local.hold.slot) = nullptr;
  });
  limbo_.clear();
  device_limbo_.clear();
  allocator_->after_fork_in_child();
  mutex_.unlock();
}

}  // namespace tensorlease::detail
