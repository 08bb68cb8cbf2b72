// SPDX-License-Identifier: Apache-2.0
// Page-locks chunks of the host heap, so that devices can reach them.
//
// The driver refuses a copy that crosses the edge of a registration, so registering parts of the
// heap in place would break other code's copies from neighbouring tensors. Instead a run of chunks
// is mapped a second time, and that second mapping is registered.
#pragma once

#include <memory>
#include <tuple>
#include <vector>

#include "driver/driver.hpp"
#include "memory/resource_cache.hpp"
#include "tensorlease/core/member.hpp"

namespace tensorlease::detail {

/// A second mapping of a run of heap chunks, which is registered with the driver.
class PinnedMapping : boost::noncopyable {
 public:
  /// The caller must hold a storage in each chunk.
  PinnedMapping(const Context& context, const Gpu& gpu, std::uint64_t first_chunk,
                std::uint64_t chunks);
  ~PinnedMapping();

  // These two functions translate an address in the heap's own mapping to the same byte of this
  // mapping, as the host and as the device address it.
  [[nodiscard]] std::byte* on_host(const void* address) const noexcept {
    return host_ + (static_cast<const std::byte*>(address) - original_);
  }
  [[nodiscard]] CUdeviceptr on_device(const void* address) const noexcept {
    return device_ + (static_cast<const std::byte*>(address) - original_);
  }
  [[nodiscard]] const Gpu& gpu() const noexcept { return gpu_; }

 private:
  PinnedMapping(const Gpu& gpu, const std::byte* original, std::uint64_t size) noexcept
      : gpu_(gpu), original_(original), size_(size) {}

  const Gpu& gpu_;
  const std::byte* original_;
  std::uint64_t size_;
  std::vector<Hold> pins_;  // These holds keep the chunks from being given back to the system.
  std::byte* host_ = nullptr;
  CUdeviceptr device_ = 0;
  bool registered_ = false;
};

/// The pinned mappings of one member, by device, first chunk and last chunk.
class PinCache
    : public ResourceCache<std::tuple<int, std::uint64_t, std::uint64_t>, PinnedMapping> {
 public:
  explicit PinCache(Member& member) noexcept : member_(member) {}

  /// Returns a mapping that covers `size` bytes of a storage that the caller holds.
  std::shared_ptr<PinnedMapping> pin(const Gpu& gpu, const void* data, std::uint64_t size);
  /// Does the same, but returns null if the memory cannot be registered.
  std::shared_ptr<PinnedMapping> try_pin(const Gpu& gpu, const void* data, std::uint64_t size);

 private:
  Member& member_;
};

}  // namespace tensorlease::detail
