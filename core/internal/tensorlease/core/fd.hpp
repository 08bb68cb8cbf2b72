// SPDX-License-Identifier: Apache-2.0
// `Fd`, a file descriptor that stays safe across forks and when the program closes it.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

#include "tensorlease/core/fork_gate.hpp"

namespace tensorlease::detail {

/// Owns a file descriptor. A forked child closes the descriptor unless it was marked as inherited:
/// an unrelated child that kept a listener, a connection or a lock open would make other processes
/// wait for it.
///
/// The program may close the descriptor, as a daemon closes all descriptors, and then get the same
/// number for a file of its own. So each use first checks which file the number refers to.
class Fd {
 public:
  Fd() noexcept = default;
  /// Calls `open` and takes the descriptor that it returns, with no fork in between. If `open`
  /// returns a negative number, the result is empty and errno is kept.
  template <typename Open>
  static Fd from(Open&& open) {
    const ForkGate gate;
    return Fd(std::forward<Open>(open)());
  }
  Fd(Fd&& other) noexcept { swap(other); }
  Fd& operator=(Fd other) noexcept {
    swap(other);
    return *this;
  }
  ~Fd();

  /// Returns the descriptor's number, or -1 if the program has closed it. This makes a system call.
  [[nodiscard]] int get() const noexcept;
  explicit operator bool() const noexcept { return fd_ >= 0; }
  void let_children_inherit() noexcept;
  /// If the program has closed this descriptor, replaces it with `same`, which must refer to the
  /// same file.
  void restore(Fd same) noexcept;

  /// Closes every descriptor that is not marked as inherited. Only the fork handler calls this.
  static void close_in_child() noexcept;

 private:
  /// A file is identified by its device and its inode.
  using FileId = std::pair<std::uint64_t, std::uint64_t>;

  static std::optional<FileId> identify(int fd) noexcept;
  explicit Fd(int fd) noexcept;
  void swap(Fd& other) noexcept;
  void link() noexcept;
  void unlink() noexcept;

  std::atomic<int> fd_{-1};
  FileId file_;
  bool inherited_ = false;
  // Every open `Fd` is on one list, which the fork gate guards.
  Fd* previous_ = nullptr;
  Fd* next_ = nullptr;
};

}  // namespace tensorlease::detail
