// SPDX-License-Identifier: Apache-2.0
// All that this process does with devices in one domain.
//
// Its thread releases holds whose streams have passed, empties limbo and closes what is idle. It
// keeps the process in the domain until the last handle is gone and nothing depends on this process
// any more, and then destroys the runtime. A forked child never touches what it inherits of one.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "ordering/device_hold.hpp"

namespace tensorlease::detail {

/// Thread-safe, for callers that have a handle into the domain.
class Runtime : public DeviceState {
  // First, since everything else needs the domain until it is destroyed.
  std::shared_ptr<DomainState> domain_;

 public:
  static constexpr DeviceType device_type = cuda_device;

  /// Initialises CUDA and starts the threads, if this is the first use.
  static Runtime& of(Member& member);

  [[nodiscard]] Member& member() const noexcept { return domain_->member(); }

  Storage allocate(const Gpu& gpu, std::uint64_t size, CUstream stream);
  /// Returns the storage, and the offset of `address` in it.
  std::pair<Storage, std::uint64_t> share(CUdeviceptr address, std::uint64_t size, CUstream stream,
                                          const std::shared_ptr<void>& keep_alive,
                                          cuda::Owner owner);
  Storage record_event(const Gpu& gpu, CUstream stream);
  bool collect(Timeout timeout);

  // For `DeviceHold`.
  struct Listing {
    CUdeviceptr address;
    std::uint64_t size;
    CUdeviceptr block_base;
    std::uint64_t block_size;
    StorageId storage;
    const DeviceHold* hold;
  };
  /// Lets `share` find a storage by its address.
  void list(const Listing& listing);
  void unlist(CUdeviceptr address, const DeviceHold* hold) noexcept;
  /// The number of a round that will cover all the work that is queued on the device now.
  std::uint64_t request_round(const Gpu& gpu) noexcept;
  [[nodiscard]] bool has_passed(std::uint64_t round) const noexcept {
    return round <= rounds_passed_.load();
  }
  void release_when_drained(std::unique_ptr<DeviceHold> hold) noexcept;
  /// Keeps a hold for good.
  void abandon(std::unique_ptr<DeviceHold> hold) noexcept;

  Windows windows;
  Imports imports;
  Exports exports;
  Fences fences;

 private:
  struct Round {
    std::uint64_t number;
    std::vector<Mark> marks;
  };

  explicit Runtime(std::shared_ptr<DomainState> domain);

  Storage produce(const Gpu& gpu, Loan loan, std::uint64_t size, CUstream stream, bool outlast);
  Loan take_from_pool(const Gpu& gpu, std::uint64_t size);
  std::pair<Storage, std::uint64_t> find_listed(CUdeviceptr address, std::uint64_t size);
  /// Looks at up to `budget` dropped holds, in turn. True if none is left.
  bool release_drained(std::size_t budget);
  bool tidy(bool all_idle);
  void advance_rounds();
  std::optional<Timeout> step();
  [[nodiscard]] bool is_alone() const noexcept;

  std::mutex listings_mutex_;
  std::multimap<CUdeviceptr, Listing> listings_;

  std::mutex dropped_mutex_;
  std::deque<std::unique_ptr<DeviceHold>> dropped_;
  std::vector<std::unique_ptr<DeviceHold>> abandoned_;
  std::atomic<std::size_t> unreleased_{0};
  std::atomic<bool> active_{false};

  std::mutex rounds_mutex_;
  std::vector<bool> round_wanted_;  // by device
  std::uint64_t next_round_ = 1;
  std::deque<Round> rounds_;  // only the worker's
  std::atomic<std::uint64_t> rounds_passed_{0};

  RateLimiter tidying_{Worker::slow_pace / 2};
  RateLimiter sweeps_{sweep_period};
  Worker worker_;
};

}  // namespace tensorlease::detail
