// SPDX-License-Identifier: Apache-2.0
// Tells a loader's worker whether a SIGINT came from outside, which Python's handlers cannot see.
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "bindings/bindings.hpp"

namespace tensorlease::python {

namespace {

std::atomic<void (*)(int)> python_handler;
std::atomic<bool> has_foreign_sigint;

void note_sender(int number, siginfo_t* info, void* /*context*/) {
  // A positive code means that the kernel sent the signal, as it does for a terminal.
  if (info->si_code > 0 || info->si_pid != getpid()) has_foreign_sigint = true;
  python_handler.load()(number);
}

// Puts `note_sender` before Python's handler. A later `signal.signal` removes it again.
void watch_sigint() {
  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  if ((action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN) {
    return;
  }
  python_handler = action.sa_handler;
  has_foreign_sigint = false;
  action.sa_sigaction = note_sender;
  action.sa_flags |= SA_SIGINFO;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace

void bind_sigint(nb::module_& module) {
  module.def("_watch_sigint", watch_sigint);
  module.def("_take_foreign_sigint", [] { return has_foreign_sigint.exchange(false); });
}

}  // namespace tensorlease::python
