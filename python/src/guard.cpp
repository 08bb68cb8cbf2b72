// SPDX-License-Identifier: Apache-2.0
// Prints Python's stacks for the guard's handler of SIGSEGV.
//
// The limited API cannot read a stack in a signal handler, but the handlers that
// `faulthandler.register` installs can. So they are registered for two unused signals, and called.
#include "guard.hpp"

#include <unistd.h>

#include <csignal>

#include "tensorlease/core/guard.hpp"

namespace tensorlease::python {

namespace {

using Handler = void (*)(int);

Handler handler_of(int number) noexcept {
  struct sigaction action = {};
  return sigaction(number, nullptr, &action) == 0 ? action.sa_handler : SIG_ERR;
}

// A handler of faulthandler, which prints the stack of one thread or of all.
class Dumper {
 public:
  explicit Dumper(bool all_threads) {
    // Programs take real-time signals from both ends of their range.
    for (number_ = (SIGRTMIN + SIGRTMAX) / 2; handler_of(number_) != SIG_DFL; ++number_) {
      if (number_ == SIGRTMAX) return;
    }
    nb::module_::import_("faulthandler").attr("register")(number_, STDERR_FILENO, all_threads);
    handler_ = handler_of(number_);
  }

  // Python removes the handler as it exits, and frees what the handler needs.
  void dump() const noexcept {
    if (handler_ != nullptr && handler_of(number_) == handler_) handler_(number_);
  }

 private:
  int number_ = 0;
  Handler handler_ = nullptr;
};

struct Dumpers {
  Dumper this_thread{false};
  Dumper all_threads{true};
};

bool is_python_thread() noexcept { return PyGILState_GetThisThreadState() != nullptr; }

// The dumpers have been made before this function can be called.
// NOLINTNEXTLINE(bugprone-exception-escape)
void print_stacks() noexcept {
  const auto& dumpers = load_once<Dumpers>();
  (is_python_thread() ? dumpers.this_thread : dumpers.all_threads).dump();
}

constexpr detail::StackPrinter stack_printer{is_python_thread, print_stacks};

}  // namespace

void prepare_guard_reports() {
  load_once<Dumpers>();
  detail::set_stack_printer(stack_printer);
  callbacks::keep_guard_in_workers();
}

void bind_guard(nb::module_& module) {
  module.def("_install_guard_handler", detail::install_guard_handler);
  module.def("_keep_standard_error", detail::keep_standard_error);
}

}  // namespace tensorlease::python
