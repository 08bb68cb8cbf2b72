// SPDX-License-Identifier: Apache-2.0
// This process's place in one domain.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "tensorlease/core/allocator.hpp"
#include "tensorlease/core/device_backend.hpp"
#include "tensorlease/core/fork_gate.hpp"
#include "tensorlease/core/holds.hpp"
#include "tensorlease/core/limbo.hpp"
#include "tensorlease/core/membership.hpp"
#include "tensorlease/storage.hpp"

namespace tensorlease::detail {

class Member;

/// What all of a process's handles to one storage share. There is one per slot, at a fixed address.
struct LocalHold {
  /// It passes through zero only under the member's mutex, which guards the rest then.
  std::atomic<std::uint32_t> handles{0};
  Member* member = nullptr;
  Hold hold;
  std::byte* data = nullptr;  ///< null for a device storage
  std::uint64_t size = 0;
  std::uint64_t generation = 0;
  std::uint64_t footprint = 0;       ///< 0 unless this process produced it and may recycle it
  SharedWord* child_word = nullptr;  ///< during a fork, the child's hold
  std::atomic<Attachment*> attachment{nullptr};
  /// Set if this is a device storage's, inherited through a fork. Such a handle holds nothing, so
  /// that the child keeps no GPU memory from its producer, and the slot's later holds go here.
  std::unique_ptr<LocalHold> successor;

  // Call both for a device storage before a message or a ticket gets a hold on it.
  /// Throws `DeviceError` if the handle holds nothing.
  void check_not_inherited() const;
  void fence_writes() const {
    const Uninterruptible takes_locks;
    if (Attachment* used = attachment.load()) used->fence_writes();
  }
};

struct StorageAccess {
  static LocalHold* local(const Storage& storage) noexcept { return storage.hold_; }
  static Storage wrap(LocalHold& local) noexcept { return Storage(&local); }
};

/// Thread-safe. Lock order: the fork gate, this member's mutex, the cold lock.
class Member final : private ForkObserver {
 public:
  /// Joins the domain in `file`, formatting it first if `is_new`.
  Member(Fd file, bool is_new, Timeout lock_timeout, const ObjectHooks& hooks);
  ~Member();

  /// Names what owns this object, so that storages can keep it alive. Call before anything else.
  void set_owner(std::weak_ptr<void> owner) noexcept { owner_ = std::move(owner); }

  [[nodiscard]] const Region& region() const noexcept { return region_; }
  [[nodiscard]] const ObjectHooks& hooks() const noexcept { return allocator_.hooks(); }
  void restore_file(Fd same) noexcept { region_.restore_file(std::move(same)); }
  /// None in a forked child that could not be made a member.
  [[nodiscard]] HoldWord self() const noexcept { return self_; }
  /// Throws `DomainError` in such a child.
  void check_joined() const {
    if (!self_) throw_not_joined();
  }
  [[nodiscard]] Context context() const {
    check_joined();
    return {region_, self_, lock_timeout_};
  }

  /// Whether `storage` is a handle into this domain.
  [[nodiscard]] bool holds(const Storage& storage) const noexcept {
    return storage && StorageAccess::local(storage)->member == this;
  }

  Storage allocate(std::uint64_t size) { return allocate(context(), size); }
  /// With a context of this member's that has another lock_timeout.
  Storage allocate(const Context& mine, std::uint64_t size);
  /// Makes a handle of a hold that is this member's already, or releases it and throws.
  Storage adopt(Hold hold) { return track(hold, 0); }
  /// For `Storage`, when its handle may be the last.
  static void drop(LocalHold& local) noexcept;

  // For the device layer.
  /// A storage of `size` bytes on a device. Every descriptor must have the same size.
  Storage allocate_on_device(std::uint64_t descriptor_size, std::uint64_t size, std::uint32_t tag);
  /// A storage of kind `block`, with a cache line in the heap. No forked child inherits the hold.
  Hold allocate_block(std::uint64_t size);
  /// Another handle to a storage that this process has held, if it still does.
  Storage find(StorageId id);
  [[nodiscard]] std::shared_ptr<void> owner() const noexcept { return owner_.lock(); }
  std::atomic<void*> device_runtime{nullptr};

  std::uint64_t trim() { return allocator_.trim(context()); }
  void sweep() noexcept;

 private:
  using LocalPage = std::array<LocalHold, 512>;

  Storage track(Hold hold, std::uint64_t footprint);
  Storage track_locked(Hold hold, std::uint64_t footprint);
  LocalHold& local_of(std::uint32_t slot) noexcept;
  void defer_release(LocalHold& local, std::unique_lock<SpinLock>& lock) noexcept;
  template <typename Visit>
  void for_each_held(Visit visit);
  [[noreturn]] void throw_not_joined() const;
  void note_fork_failure(const std::exception& error) noexcept;

  void before_fork() noexcept override;
  void after_fork_in_parent() noexcept override;
  void after_fork_in_child() noexcept override;

  Region region_;
  Timeout lock_timeout_;
  Allocator allocator_;
  std::unique_ptr<LivenessLock> liveness_;
  HoldWord self_;
  std::weak_ptr<void> owner_;

  SpinLock mutex_;
  std::vector<std::unique_ptr<LocalPage>> locals_;
  std::uint64_t held_count_ = 0;
  std::shared_ptr<void> keep_alive_;  // the owner, while anything is held
  Limbo limbo_;
  Limbo descriptor_limbo_;
  std::unique_ptr<LivenessLock> child_liveness_;
  std::array<char, 256> fork_failure_{};
};

}  // namespace tensorlease::detail
