// SPDX-License-Identifier: Apache-2.0
// `Member`, which is this process's membership of one domain, and the holds that its handles share.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "tensorlease/core/device_backend.hpp"
#include "tensorlease/core/fork_gate.hpp"
#include "tensorlease/core/limbo.hpp"

namespace tensorlease::detail {

class Allocator;

/// What this layer needs from the layer that defines the kinds of named object.
struct ObjectHooks {
  /// Frees what dead members left half done in named objects.
  void (*repair)(const Context& context);
  /// Returns a sentence that names the largest holders of memory, for an error message.
  std::string (*describe_holders)(const Region& region);
  /// The names of all the kinds, in the plural, for an error message.
  const char* kind_names;
};

/// The free bytes of the heap: all of them, and the most that are in one extent.
struct FreeSpace {
  std::uint64_t total = 0;
  std::uint64_t largest = 0;
};

/// Measures the heap's free space under the cold lock, leaving out holes below `smallest_hole`.
FreeSpace measure_free_space(const Context& context, std::uint64_t smallest_hole = cache_line);

/// How often each member's background thread calls `Member::sweep`.
inline constexpr std::chrono::milliseconds sweep_period{250};

/// The state that all of a process's handles to one storage share. It has a fixed address, and
/// serves another storage after the last of those handles is gone.
struct LocalHold {
  /// The count changes to or from zero only under the member's mutex. While it is zero, that mutex
  /// guards the other fields.
  std::atomic<std::uint32_t> handles{0};
  DeviceType device_type{};  ///< Only a device storage has a device type.
  Member* member = nullptr;
  Hold hold;
  std::byte* data = nullptr;  ///< This is null for a device storage.
  std::uint64_t size = 0;
  std::uint64_t generation = 0;
  /// This is 0 unless this process produced the storage and may recycle it.
  std::uint64_t footprint = 0;
  SharedWord* child_word = nullptr;  ///< During a fork, this is the child's hold.
  std::atomic<DeviceUse*> device_use{nullptr};
  /// This is set in a forked child for a device storage whose handles it inherited. Those handles
  /// hold nothing, so that the child keeps no GPU memory from its producer. The child's later holds
  /// on the slot use another `LocalHold`.
  bool is_inherited = false;
  /// This is set for a guarded handle, whose `data` is read-only and whose hold has no word. A
  /// device backend must use `unguarded(local)` instead; see guard.hpp.
  bool is_guarded = false;
  LocalHold* next_unused = nullptr;

  /// Throws `DeviceError` if the handle was inherited and so holds nothing. For a device storage,
  /// call this and `fence_writes` before a message or a ticket gets a hold on the storage.
  void check_not_inherited() const;
  void fence_writes() const {
    const Uninterruptible takes_locks;
    if (DeviceUse* use = device_use.load()) use->fence_writes();
  }
};

/// Converts between a `Storage` and its private `LocalHold`.
struct StorageAccess {
  static LocalHold* local(const Storage& storage) noexcept { return storage.hold_; }
  static Storage wrap(LocalHold& local) noexcept { return Storage(&local); }
};

/// This process's membership of one domain. This class is thread-safe. Locks are taken in this
/// order: the fork gate, this member's mutex, the cold lock.
class Member final : private ForkObserver {
 public:
  /// Joins the domain in `file`, and formats the file if `is_new`.
  Member(Fd file, bool is_new, Timeout lock_timeout, const ObjectHooks& hooks);
  ~Member();

  /// Sets the owner of this object, which storages then keep alive. Call this before any other
  /// method.
  void set_owner(std::weak_ptr<void> owner) noexcept { owner_ = std::move(owner); }

  [[nodiscard]] const Region& region() const noexcept { return region_; }
  [[nodiscard]] const ObjectHooks& hooks() const noexcept { return hooks_; }
  void restore_file(Fd same) noexcept { region_.restore_file(std::move(same)); }
  /// Returns this member's word, which is empty in a forked child that could not be made a member.
  [[nodiscard]] HoldWord self() const noexcept { return self_; }
  /// Throws `DomainError` in a forked child that could not be made a member.
  void check_joined() const {
    if (!self_) throw_not_joined();
  }
  [[nodiscard]] Context context() const {
    check_joined();
    return {region_, self_, lock_timeout_};
  }

  /// Returns whether `storage` is a handle into this domain.
  [[nodiscard]] bool holds(const Storage& storage) const noexcept {
    return storage && StorageAccess::local(storage)->member == this;
  }

  Storage allocate(std::uint64_t size) { return allocate(context(), size); }
  /// Allocates with a context of this member that has a different lock timeout.
  Storage allocate(const Context& own, std::uint64_t size);
  /// Makes a handle from a hold that this member already has. If this throws, the hold is released.
  Storage adopt(Hold hold) { return track(hold, 0); }
  /// Drops one handle. `Storage` calls this when its handle may be the last.
  static void drop(LocalHold& local) noexcept;

  /// Makes a storage that stands for `size` bytes on a device. Its extent has `description_size`
  /// bytes, in which the backend describes that memory. This and the methods below are for device
  /// backends.
  Storage allocate_on_device(DeviceType type, std::uint64_t description_size, std::uint64_t size,
                             std::uint32_t tag);
  /// Makes a storage of kind `block`, with one cache line in the heap. No forked child inherits the
  /// hold.
  Hold allocate_block(std::uint64_t size);
  /// Returns another handle to a storage that this process has held, or a null handle if it has
  /// released the storage.
  Storage find(StorageId id);
  [[nodiscard]] std::shared_ptr<void> owner() const noexcept { return owner_.lock(); }
  /// Returns a backend's state for this member, or null if none has been set. `State` derives from
  /// `DeviceState` and has a constant `device_type`. The backend owns the state.
  template <typename State>
  [[nodiscard]] State* device_state() const noexcept {
    return static_cast<State*>(device_states_[State::device_type].load());
  }
  template <typename State>
  void set_device_state(State* state) noexcept {
    device_states_[State::device_type].store(state);
  }

  /// Returns how many bytes a cache of `size` bytes can add, and still leave the job room in the
  /// heap, /dev/shm, its cgroups and the machine. This takes the cold lock and makes system calls.
  [[nodiscard]] std::uint64_t spare_bytes(std::uint64_t size) const;
  /// Commits `size` free bytes, which then stay committed while they are idle.
  void reserve(std::uint64_t size);
  /// Gives back all the memory that nobody holds, and returns how many bytes that was.
  std::uint64_t trim();
  /// Does the periodic work, and ends the process if it has lost its liveness lock.
  void sweep() noexcept;

 private:
  static constexpr std::size_t slots_per_page = 512;
  using LocalPage = std::array<LocalHold*, slots_per_page>;

  Storage recycle_or_allocate(const Context& own, std::uint64_t size);
  Storage allocate_poisoned(const Context& own, std::uint64_t size);
  Storage track(Hold hold, std::uint64_t footprint);
  Storage track_locked(Hold hold, std::uint64_t footprint);
  void make_room_for(Hold hold);
  LocalHold*& local_of(std::uint32_t slot) noexcept;
  void defer_release(LocalHold& local, std::unique_lock<SpinLock>& lock) noexcept;
  void poison_and_release(const LocalHold& local, std::unique_lock<SpinLock>& lock) noexcept;
  template <typename Visit>
  void for_each_held(Visit visit);
  [[noreturn]] void throw_not_joined() const;
  void note_fork_failure(const std::exception& error) noexcept;

  void before_fork() noexcept override;
  void after_fork_in_parent() noexcept override;
  void after_fork_in_child() noexcept override;

  Region region_;
  Timeout lock_timeout_;
  ObjectHooks hooks_;
  std::unique_ptr<Allocator> allocator_;
  std::unique_ptr<LivenessLock> liveness_;
  HoldWord self_;
  std::weak_ptr<void> owner_;
  std::array<std::atomic<DeviceState*>, max_device_types> device_states_{};

  SpinLock mutex_;
  // A process may read millions of storages in turn, so a slot that it does not hold costs it only
  // a null pointer.
  std::vector<std::unique_ptr<LocalPage>> pages_;
  std::deque<LocalHold> locals_;
  LocalHold* first_unused_ = nullptr;
  std::uint64_t held_count_ = 0;
  std::shared_ptr<void> keep_alive_;  // This has the owner while any storage is held.
  Limbo limbo_;
  Limbo device_limbo_;
  std::unique_ptr<LivenessLock> child_liveness_;
  std::array<char, 256> fork_failure_{};
};

}  // namespace tensorlease::detail
