// SPDX-License-Identifier: Apache-2.0
// The observer through which the library's waits give up the GIL and run signal handlers.
#include "gil.hpp"

#include <unistd.h>

#include <utility>

#include "daemon_threads.hpp"
#include "objects.hpp"
#include "tensorlease/error.hpp"

namespace tensorlease::python {

WithoutGil::WithoutGil(bool from_the_start) noexcept {
  park_this_thread_at_exit();
  if (from_the_start) state_ = PyEval_SaveThread();
}

void WithoutGil::acquire() noexcept {
  if (state_ != nullptr) PyEval_RestoreThread(std::exchange(state_, nullptr));
}

void WithoutGil::before_wait() noexcept {
  if (state_ == nullptr) state_ = PyEval_SaveThread();
  if (next_signal_check_.timeout() != Timeout::max()) return;
  next_signal_check_ = detail::Deadline(longest_sleep);
  static_cast<void>(next_signal_check_.left());  // The first look starts the deadline.
}

// A signal does not end a sleep if another thread took it, or if it came between two sleeps. So the
// handlers are also run at an interval.
void WithoutGil::after_sleep(bool ended_by_signal) {
  if (!ended_by_signal && !next_signal_check_.passed()) return;
  next_signal_check_ = detail::Deadline(Timeout::max());
  const pid_t waiter = getpid();
  acquire();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  // Without a GIL, an object that this thread made and another has dropped ends only when this
  // thread next enters a Python function.
  if constexpr (is_free_threaded) callbacks::do_nothing();
  if (getpid() != waiter) {
    throw DomainError("a signal handler forked during this call, which goes on only in the parent");
  }
  before_wait();
}

}  // namespace tensorlease::python
