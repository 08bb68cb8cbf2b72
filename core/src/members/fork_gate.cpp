// SPDX-License-Identifier: Apache-2.0
// The fork gate and the fork handlers.
#include "tensorlease/core/fork_gate.hpp"

#include <pthread.h>

#include <cerrno>
#include <mutex>
#include <vector>

#include "members/gpu_descriptors.hpp"
#include "tensorlease/core/fd.hpp"
#include "tensorlease/core/wait.hpp"

namespace tensorlease::detail {

namespace {

// These variables are never destroyed, since static destructors may still drop handles.
constinit std::mutex gate_mutex;
constinit thread_local int gate_depth = 0;
constinit std::vector<ForkObserver*>* observers = nullptr;

void lock_gate() noexcept {
  if (gate_depth++ != 0) return;
  Uninterruptible::begin();
  gate_mutex.lock();
}

void unlock_gate() noexcept {
  if (--gate_depth != 0) return;
  gate_mutex.unlock();
  Uninterruptible::end();
}

void notify(void (ForkObserver::*event)() noexcept) noexcept {
  if (observers == nullptr) return;
  for (ForkObserver* observer : *observers) (observer->*event)();
}

// This runs at load time, since a handler that was registered on first use could miss a fork that
// is already under way.
[[gnu::constructor(101)]] void register_fork_handlers() {
  pthread_atfork(
      [] {
        lock_gate();
        notify(&ForkObserver::before_fork);
      },
      [] {
        const int fork_error = errno;
        notify(&ForkObserver::after_fork_in_parent);
        unlock_gate();
        errno = fork_error;
      },
      [] {
        notify(&ForkObserver::after_fork_in_child);
        Fd::close_in_child();
        drop_gpu_descriptors_in_child();
        unlock_gate();
      });
}

}  // namespace

ForkGate::ForkGate() { lock_gate(); }
ForkGate::~ForkGate() { unlock_gate(); }

void ForkObserver::observe_forks() {
  const ForkGate gate;
  if (observers == nullptr) observers = new std::vector<ForkObserver*>;
  observers->push_back(this);
}

void ForkObserver::ignore_forks() noexcept {
  const ForkGate gate;
  if (observers != nullptr) std::erase(*observers, this);
}

}  // namespace tensorlease::detail
