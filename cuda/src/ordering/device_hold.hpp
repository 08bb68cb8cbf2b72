// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "memory/exports.hpp"
#include "memory/imports.hpp"
#include "ordering/fences.hpp"
#include "tensorlease/core/device_backend.hpp"

namespace tensorlease::detail {

class Runtime;

/// What this process's streams may be doing with one storage, on a device or pinned on the host.
/// Thread-safe while there is a handle. After that only its runtime touches it.
class DeviceHold final : public DeviceUse {
 public:
  /// The one for a storage that the caller has a handle to, made if need be.
  static DeviceHold& of(LocalHold& local);
  /// Makes the one for a new storage. It takes `loan`, unless it throws. Work on `stream` delays
  /// the release only if `outlast_stream`.
  static DeviceHold& produce(LocalHold& local, const Gpu& gpu, Loan& loan, CUstream stream,
                             bool outlast_stream);

  DeviceHold(Runtime& runtime, const LocalHold& local) noexcept;
  ~DeviceHold() = default;

  // For a device storage. Both return its first byte.
  std::byte* use_on(CUstream stream);
  std::byte* use_on_last_stream();
  /// Adds a fence even though the storage is empty.
  void record();
  bool wait(Timeout timeout);

  /// For a host storage. Returns its first byte, in a window.
  std::byte* pin(const Gpu& gpu, CUstream stream);
  void hold_for_all_streams() noexcept { all_streams_.store(true); }

  void fence_writes() override;
  void release_later(Hold hold) noexcept override;

  /// Whether the hold may go. Once it is true, call `release`.
  [[nodiscard]] bool is_drained();
  void release();

 private:
  struct Use {
    const Gpu* gpu;
    CUstream stream;
    bool outlast;          // whether the hold must outlast its work
    FencePoint ordered{};  // the fence that it is known to follow
  };

  Use& name_stream(const Gpu& gpu, CUstream stream, bool outlast);
  void map();
  void order(Use& use, FencePoint point);
  std::byte* use_locked(CUstream stream);

  Runtime& runtime_;
  const StorageId id_;
  const std::uint64_t size_;
  std::byte* const host_data_;
  Descriptor* const descriptor_;
  std::atomic<bool> all_streams_{false};

  std::mutex mutex_;
  std::vector<Use> uses_;
  CUstream last_stream_ = nullptr;
  std::optional<FenceUser> fence_;  // set once it is mapped
  CUdeviceptr address_ = 0;
  Loan loan_;
  std::shared_ptr<Import> import_;
  std::vector<std::shared_ptr<Window>> windows_;
  bool listed_ = false;

  Hold hold_;
  std::vector<Mark> marks_;
  std::uint64_t round_ = 0;
  bool settled_ = false;
};

}  // namespace tensorlease::detail
