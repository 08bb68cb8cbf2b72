// SPDX-License-Identifier: Apache-2.0
// All the state that this process has for devices in one domain.
//
// The runtime has two threads beside the fences' watcher. The releaser polls, and releases the
// holds whose streams have finished. The reclaimer does all that can wait for the GPU or run the
// program's code: it destroys keep-alives, and closes and frees what has been asked for.
//
// The runtime keeps the process in the domain until the last handle is gone and no other member
// depends on this process, and then the reclaimer destroys the runtime. A forked child never
// touches a runtime that it inherits.
#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "ordering/device_hold.hpp"
#include "tensorlease/cuda/internal_calls.hpp"

namespace tensorlease::detail {

/// A running peer's threads answer within this time, and its GPU's queue ends within the other.
inline constexpr Timeout peer_delay = std::chrono::milliseconds(250);
inline constexpr Timeout gpu_delay = std::chrono::seconds(10);

/// One member's state for devices. This class is thread-safe. A caller must have a handle into the
/// domain.
class Runtime : public DeviceState {
  // This field comes first, because the destructors of the other fields need the domain.
  std::shared_ptr<DomainState> domain_;

 public:
  static constexpr DeviceType device_type = cuda_device;

  /// Returns a member's runtime. The first call initialises CUDA and starts the threads.
  static Runtime& of(Member& member);

  /// Returns a handle to each domain in which this process has a runtime.
  static std::vector<Domain> domains();

  [[nodiscard]] Member& member() const noexcept { return domain_->member(); }

  // These functions implement the calls in tensorlease/cuda.hpp.
  Storage allocate(const Gpu& gpu, std::uint64_t size, CUstream stream);
  /// Returns the storage, and the offset of `address` in it.
  std::pair<Storage, std::uint64_t> share(CUdeviceptr address, std::uint64_t size, CUstream stream,
                                          const std::shared_ptr<void>& keep_alive,
                                          cuda::Owner owner);
  bool collect(Timeout timeout);

  // These functions serve an allocator that is short of memory, in `internal_calls.hpp`'s terms.
  void reclaim_before_allocating(std::uint64_t size);
  void give_back(Urgency urgency);

  /// Takes a hold whose last handle is gone, and releases it once its streams have finished.
  void release_when_drained(std::unique_ptr<DeviceHold> hold) noexcept;
  /// Takes a hold that will never be released.
  void abandon(std::unique_ptr<DeviceHold> hold) noexcept;

  PinCache pins;
  ImportCache imports;
  Exports exports;
  Fences fences;
  AddressIndex addresses;

 private:
  explicit Runtime(std::shared_ptr<DomainState> domain);

  Storage produce(const Gpu& gpu, BlockSlice slice, std::uint64_t size, CUstream stream,
                  bool delays_release);
  BlockSlice take_from_pool(const Gpu& gpu, std::uint64_t size);
  /// Checks up to `budget` dropped holds, in rotation, and releases those that are drained. Returns
  /// true if no hold is left.
  bool release_drained(std::size_t budget);
  /// Polls this process's streams, and releases all that is drained. Returns true if no hold is
  /// left.
  bool poll_and_release();
  /// Frees and closes all idle device memory. Returns false if a block that was asked for after
  /// `since` is not freed yet.
  bool free_idle(Clock::time_point since = {});
  Timeout release_step();
  std::optional<Timeout> reclaim_step();
  bool leave_if_unneeded();
  [[nodiscard]] bool is_alone() const noexcept;

  std::mutex dropped_mutex_;
  std::deque<std::unique_ptr<DeviceHold>> dropped_;
  std::vector<std::unique_ptr<DeviceHold>> abandoned_;
  std::atomic<std::size_t> unreleased_{0};
  std::atomic<std::uint64_t> drops_{0};
  std::uint64_t drops_at_last_step_ = 0;
  std::atomic<int> quick_steps_left_{0};

  RateLimiter sweeps_{sweep_period};
  BackgroundThread releaser_;
  BackgroundThread reclaimer_;
};

}  // namespace tensorlease::detail
