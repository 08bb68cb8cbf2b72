// SPDX-License-Identifier: Apache-2.0
// The descriptor store, which keeps the file descriptors of pool blocks for as long as the domain
// has a member, so that a block outlives the process that allocated it.
//
// Every member has both ends of the domain's socket pair. An entry is a message that waits in that
// pair with its descriptor attached, so every member can reach the entry and no member has to
// answer. To reach an entry, the holder of the store's lock moves the entries before it to the
// back. The holder sends each copy before it takes the original, so a death in between leaves a
// duplicate and loses nothing.
//
// Every member sweeps the store, whether or not it uses a GPU, so this file is also built without
// CUDA and must include no CUDA header.
#pragma once

#include <cstdint>
#include <functional>

#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::detail {

/// A short-lived view of a domain's descriptor store. Its calls are thread-safe, and throw
/// `TimeoutError` if another member is stopped while it holds the store's lock.
class FdStore {
 public:
  /// Identifies a block. The records of the storages in the block have the same `owner` and `tag`.
  struct Key {
    HoldWord owner;
    std::uint64_t tag = 0;
    friend bool operator==(Key, Key) noexcept = default;
  };

  FdStore(const SocketPair& sockets, const Context& context) noexcept
      : sockets_(sockets), context_(context) {}
  explicit FdStore(DomainState& domain)
      : FdStore(domain.socket_pair(), domain.member().context()) {}

  /// Stores a copy of `descriptor`. Throws `LimitError` if the store is full.
  void put(Key key, const Fd& descriptor) const;
  /// Returns a copy of the descriptor that is stored under `key`, or an empty `Fd`.
  [[nodiscard]] Fd get(Key key) const;
  void erase(Key key) const;
  /// Erases the entry of each former member's block in which no storage is held any more.
  void sweep() const;

 private:
  enum class Action : std::uint8_t { keep, erase, stop };

  [[nodiscard]] std::size_t size() const;
  void push(Key key, const Fd& descriptor) const;
  /// Takes the lock and visits each entry once. Returns the descriptor of the entry at which
  /// `visit` stopped, or an empty `Fd`.
  Fd rotate(const std::function<Action(Key)>& visit) const;

  const SocketPair& sockets_;
  Context context_;
};

}  // namespace tensorlease::detail
