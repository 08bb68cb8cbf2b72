// SPDX-License-Identifier: Apache-2.0
// `ChannelEvent`, which wakes both the threads that sleep on a channel and the bells that watch it.
//
// A bell is a datagram socket, which an event loop can wait for. The bells of a domain have
// numbers, and a bell's address follows from its number.
//
//   arm    raise the highest number; set the bell's bit; check the condition; poll the socket
//   ring   change the condition; take all the bits; send a datagram to each bell that had one
//
// So either the watcher sees the change, or its socket becomes readable. Nobody waits for a bell,
// and the bit of a dead member's bell costs one failed system call. A member that dies before its
// datagram loses the wake, so a watcher also checks now and then. tests/proof/bell.pml is a model.
#pragma once

#include <atomic>
#include <cstdint>

#include "tensorlease/core/region.hpp"

namespace tensorlease::detail {

/// An `EventCount` that bells can watch too. It lies in a named object's body. Every access is
/// sequentially consistent, as the accesses to the condition must be.
class ChannelEvent {
 public:
  /// Bells whose numbers differ by a multiple of this share a bit, and are rung together.
  static constexpr std::uint32_t bits = 64;

  /// Call this when the named object is made, since its body may have held anything.
  void format(const Region& region) noexcept {
    armed_.store(0);
    highest_bell_.store(0);
    offset_.overwrite(region.offset_of(this));
  }

  [[nodiscard]] std::uint32_t prepare() noexcept { return threads_.prepare(); }
  void sleep(std::uint32_t prepared, Timeout longest) { threads_.sleep(prepared, longest); }
  /// Has the next notification ring that bell.
  void arm(std::uint32_t bell) noexcept {
    raise_to(highest_bell_, bell);
    const std::uint64_t bit = std::uint64_t{1} << (bell % bits);
    if ((armed_.load() & bit) == 0) armed_.fetch_or(bit);
  }

  /// Rings every armed bell, since the loop behind any one of them may be busy.
  void notify_bells() noexcept {
    if (armed_.load() != 0) [[unlikely]] {
      ring();
    }
  }
  void notify() noexcept {
    threads_.notify();
    notify_bells();
  }
  void notify_all() noexcept {
    threads_.notify_all();
    notify_bells();
  }
  void notify_next() noexcept { threads_.notify_next(); }

 private:
  void ring() noexcept;

  EventCount threads_;
  std::atomic<std::uint32_t> highest_bell_;
  std::atomic<std::uint64_t> armed_;
  Guarded<std::uint64_t> offset_;  // The event's offset in the file leads a waker to the domain.
};
static_assert(sizeof(ChannelEvent) <= cache_line);

}  // namespace tensorlease::detail
