// SPDX-License-Identifier: Apache-2.0
// Page-locks chunks of the heap.
//
// The driver refuses a copy that crosses the edge of a registration, so registering parts of the
// heap in place would break other code's copies from neighbouring tensors. Instead a run of chunks
// is mapped a second time, and that window is registered.
#pragma once

#include <memory>
#include <tuple>
#include <vector>

#include "driver/driver.hpp"
#include "memory/cache.hpp"
#include "tensorlease/core/member.hpp"

namespace tensorlease::detail {

class Window {
 public:
  /// The caller must hold a storage in each chunk.
  Window(const Context& context, const Gpu& gpu, std::uint64_t first_chunk, std::uint64_t chunks);
  ~Window() { close(); }
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  // Where an address in the heap's own mapping is in this window, for the host and for the device.
  [[nodiscard]] std::byte* on_host(const void* address) const noexcept {
    return host_ + (static_cast<const std::byte*>(address) - original_);
  }
  [[nodiscard]] CUdeviceptr on_device(const void* address) const noexcept {
    return device_ + (static_cast<const std::byte*>(address) - original_);
  }
  [[nodiscard]] const Gpu& gpu() const noexcept { return gpu_; }

 private:
  void close() noexcept;

  const Gpu& gpu_;
  const std::byte* original_;
  std::uint64_t size_;
  std::vector<Hold> pins_;
  std::byte* host_ = nullptr;
  CUdeviceptr device_ = 0;
  bool registered_ = false;
};

/// Thread-safe.
class Windows {
 public:
  explicit Windows(Member& member) noexcept : member_(member) {}

  /// A window on bytes of a storage that the caller holds.
  std::shared_ptr<Window> over(const Gpu& gpu, const void* data, std::uint64_t size);
  void evict(bool all_idle);
  [[nodiscard]] bool is_changing() { return cache_.is_changing(); }

 private:
  using Key = std::tuple<int, std::uint64_t, std::uint64_t>;  // a device, a first and a last chunk

  Member& member_;
  Cache<Key, Window> cache_;
};

}  // namespace tensorlease::detail
