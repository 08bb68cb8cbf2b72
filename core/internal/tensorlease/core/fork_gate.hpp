// SPDX-License-Identifier: Apache-2.0
// What keeps a fork, in any thread, from seeing this library's state half changed.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

namespace tensorlease::detail {

/// While one exists, no other thread forks or has one. A thread may nest them. Never wait for
/// another process or thread inside one.
class ForkGate {
 public:
  ForkGate();
  ~ForkGate();
  ForkGate(const ForkGate&) = delete;
  ForkGate& operator=(const ForkGate&) = delete;
};

/// Something with work to do around a fork. All three calls run with the gate closed.
class ForkObserver {
 public:
  ForkObserver(const ForkObserver&) = delete;
  ForkObserver& operator=(const ForkObserver&) = delete;

  virtual void before_fork() noexcept {}
  virtual void after_fork_in_parent() noexcept {}
  virtual void after_fork_in_child() noexcept = 0;

 protected:
  ForkObserver() = default;
  ~ForkObserver() = default;
  /// Call these last in the constructor and first in the destructor.
  void observe_forks();
  void ignore_forks() noexcept;
};

/// Owns a descriptor. A forked child closes it unless it was marked as inherited: a bystander that
/// kept a listener, a connection or a lock open would make others wait for it.
///
/// The program may close the descriptor, as a daemon does with all of them, and get its number
/// again for a file of its own. So each use first checks which file the number names.
class Fd {
 public:
  Fd() noexcept = default;
  /// Takes what `open` returns, with no fork in between. If that is negative, the result is empty
  /// and errno is kept.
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

  /// The number, or -1 if the program has closed it. Makes a system call.
  [[nodiscard]] int get() const noexcept;
  explicit operator bool() const noexcept { return fd_ >= 0; }
  void let_children_inherit() noexcept;
  /// If the program has closed this one, takes over another descriptor of the same file.
  void restore(Fd same) noexcept;

  /// For the fork handler.
  static void close_in_child() noexcept;

 private:
  /// A device and an inode.
  using FileId = std::pair<std::uint64_t, std::uint64_t>;

  static std::optional<FileId> identify(int fd) noexcept;
  explicit Fd(int fd) noexcept;
  void swap(Fd& other) noexcept;
  void link() noexcept;
  void unlink() noexcept;

  std::atomic<int> fd_{-1};
  FileId file_;
  bool inherited_ = false;
  // Every open Fd is on one list, guarded by the gate.
  Fd* previous_ = nullptr;
  Fd* next_ = nullptr;
};

}  // namespace tensorlease::detail
