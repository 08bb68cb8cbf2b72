// SPDX-License-Identifier: Apache-2.0
// The fork gate, which keeps a fork in any thread from seeing this library's state half changed,
// and the observers that the fork handlers call.
#pragma once

#include <boost/core/noncopyable.hpp>
namespace tensorlease::detail {

/// Locks the process-wide fork gate. While a thread has a `ForkGate`, no other thread can fork or
/// construct a `ForkGate`. The lock is recursive. Never wait for another process or thread while
/// holding it.
class ForkGate : boost::noncopyable {
 public:
  ForkGate();
  ~ForkGate();
};

/// The base of an object that has work to do around a fork. All three hooks run with the fork gate
/// locked.
class ForkObserver : boost::noncopyable {
 public:
  virtual void before_fork() noexcept {}
  virtual void after_fork_in_parent() noexcept {}
  virtual void after_fork_in_child() noexcept = 0;

 protected:
  ForkObserver() = default;
  ~ForkObserver() = default;
  /// Call `observe_forks` last in the constructor, and `ignore_forks` first in the destructor.
  void observe_forks();
  void ignore_forks() noexcept;
};

}  // namespace tensorlease::detail
