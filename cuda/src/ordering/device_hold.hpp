// SPDX-License-Identifier: Apache-2.0
// The device's side of a hold: the storage's mapping, the streams that use it, and its delayed
// release.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "memory/address_index.hpp"
#include "memory/exports.hpp"
#include "memory/imports.hpp"
#include "ordering/fences.hpp"
#include "tensorlease/core/device_backend.hpp"

namespace tensorlease::detail {

class Runtime;

/// Memory of this size is released and reclaimed without the usual delays, since each delay may
/// make its owner allocate it once more.
inline constexpr std::uint64_t large_size = std::uint64_t{1} << 20;

/// Tracks the streams of this process that use one storage, which is on a device or is pinned on
/// the host. This class is thread-safe while the storage has a handle. After that only the runtime
/// uses the object.
class DeviceHold final : public DeviceUse {
 public:
  /// Returns the device hold of a storage that the caller has a handle to, and makes it if need be.
  static DeviceHold& of(LocalHold& local);
  /// Fills in a new storage's record and makes its device hold. It moves from `slice` unless it
  /// throws. The release waits for the work on `stream` only if `delays_release` is set.
  static void produce(LocalHold& local, const Gpu& gpu, BlockSlice& slice, CUstream stream,
                      bool delays_release);

  DeviceHold(Runtime& runtime, const LocalHold& local) noexcept;

  /// Maps a device storage, orders `stream` after the storage's senders, and returns its first
  /// byte. Without a stream, this call uses the stream that was given last, or else the default
  /// stream.
  std::byte* use_on(std::optional<CUstream> stream);
  /// Adds a fence point after the work on every stream in use, even if the storage is empty.
  void record();
  /// Waits on the host for the latest fence point. Returns false on a timeout.
  bool wait(Timeout timeout);

  enum class Pinning : std::uint8_t { required, if_possible };
  /// Pins a host storage for use on `stream`, and returns its first byte in the pinned mapping. If
  /// the driver refuses, it either throws or returns the pageable address.
  std::byte* pin(const Gpu& gpu, CUstream stream, Pinning pinning);
  void hold_for_all_streams() noexcept { all_streams_.store(true); }

  void fence_writes() override {
    if (size_ != 0) record();
  }
  void release_later(Hold hold) noexcept override;

  /// Returns whether the streams have finished with the storage, after which `release` may be
  /// called.
  [[nodiscard]] bool is_drained();
  /// Tells the exporter not to expect a quick release, unless the poll came right after the drop.
  void note_still_busy(Clock::time_point polled) noexcept;
  void release();
  /// Returns whether the exporter may be about to allocate as much again.
  [[nodiscard]] bool is_large_import() const noexcept { return import_ && size_ >= large_size; }

 private:
  struct StreamUse {
    const Gpu* gpu;
    CUstream stream;
    bool delays_release;   // Whether the release must wait for the stream's work.
    bool is_private;       // Whether the stream is this library's own, which sends ignore.
    FencePoint ordered{};  // The point that the stream is known to follow.
  };

  StreamUse& add_stream(const Gpu& gpu, CUstream stream, bool delays_release);
  void map();
  void order(StreamUse& use, FencePoint point);
  void record_end_of_use() noexcept;

  Runtime& runtime_;
  const StorageId id_;
  const std::uint64_t size_;
  std::byte* const host_data_;
  DeviceStorageRecord* const record_;
  std::atomic<bool> all_streams_{false};

  std::mutex mutex_;
  std::vector<StreamUse> uses_;
  CUstream last_stream_ = nullptr;
  std::optional<FenceUser> fence_;  // It is set once the storage is mapped.
  CUdeviceptr address_ = 0;
  BlockSlice slice_;
  std::shared_ptr<ImportedBlock> import_;
  std::vector<std::shared_ptr<PinnedMapping>> pins_;
  std::optional<AddressIndex::Position> index_entry_;

  // These fields are used once the last handle is gone.
  Hold hold_;
  std::vector<StreamEvent> events_;
  std::uint64_t round_ = 0;
  bool fence_done_ = false;
  std::optional<Clock::time_point> polled_by_;
};

}  // namespace tensorlease::detail
