// SPDX-License-Identifier: Apache-2.0
// Keeps descriptors of device memory for as long as the domain has a member.
//
// Every member has both ends of one socket pair, from joining. A deposit is a message that waits in
// it with its descriptor attached, so it is with all members at once and needs none to answer. To
// reach one, the holder of the descriptor store's lock moves those before it to the back. It sends
// the copy before it takes the original, so a death in between leaves a duplicate and loses
// nothing.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "tensorlease/core/region.hpp"

namespace tensorlease::detail {

/// Thread-safe. Its calls throw `TimeoutError` if a member is stopped in the middle of one.
class FdStore {
 public:
  using Ends = std::array<Fd, 2>;

  /// A block of device memory. Its storages have the same `owner` and `tag`.
  struct Key {
    HoldWord owner;
    std::uint64_t tag = 0;
    friend bool operator==(Key, Key) noexcept = default;
  };

  static Ends create();
  explicit FdStore(Ends ends) noexcept;

  [[nodiscard]] const Ends& ends() const noexcept { return ends_; }
  /// Replaces the ends that the program has closed.
  void restore(Ends same) noexcept;

  /// Throws `LimitError` if the descriptor store is full.
  void deposit(const Context& context, Key key, const Fd& descriptor) const;
  /// A copy of a deposit; empty if there is none.
  [[nodiscard]] Fd fetch(const Context& context, Key key) const;
  void withdraw(const Context& context, Key key) const;
  /// Discards the deposits of former members in which no storage is held any more.
  void sweep(const Context& context) const;

 private:
  enum class Verdict : std::uint8_t { keep, discard, stop };

  [[nodiscard]] std::size_t size() const;
  void push(Key key, const Fd& descriptor) const;
  /// Returns the descriptor at which `judge` stopped, if it did.
  Fd rotate(const std::function<Verdict(Key)>& judge) const;

  Ends ends_;
};

}  // namespace tensorlease::detail
