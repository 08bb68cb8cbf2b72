// SPDX-License-Identifier: Apache-2.0
// The guard's handler of SIGSEGV, which reports a write to a guarded mapping and passes every other
// signal on.
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <csignal>
#include <string_view>
#include <utility>

#include "guard/guarded_holds.hpp"
#include "tensorlease/core/fork_gate.hpp"
#include "tensorlease/core/guard.hpp"

namespace tensorlease::detail {

namespace {

using Action = struct sigaction;
using FileStatus = struct stat;

// A thread without a stack waits this long for one that has a stack to fault too. The thread that
// starts a parallel loop of OpenMP takes a share of the loop, so it usually does.
constexpr int wait_for_caller_ms = 250;
// A report that takes longer than this is stuck, as on a full pipe.
constexpr int wait_for_report_ms = 5000;

constinit std::atomic<const StackPrinter*> stack_printer{nullptr};

// The descriptor is set last, and stays open. The program may close it and reuse its number.
constinit FileStatus kept_file{};
constinit pid_t keeping_pid = 0;
constinit std::atomic<int> kept_fd{-1};

// Several threads may fault at once. One prints the message, and one the stack. The first two
// variables have a pid, so that a child which was forked meanwhile makes a report of its own.
constinit std::atomic<pid_t> message_begun{0};
constinit std::atomic<pid_t> stack_begun{0};
constinit std::atomic<bool> is_message_done{false};

bool is_first(std::atomic<pid_t>& begun) noexcept { return begun.exchange(getpid()) != getpid(); }

template <typename Condition>
void wait_until(int limit_ms, Condition condition) noexcept {
  constexpr int step_ms = 10;
  for (int waited = 0; waited < limit_ms && !condition(); waited += step_ms) {
    poll(nullptr, 0, step_ms);
  }
}

bool is_kept_file(int fd) noexcept {
  FileStatus file{};
  return fstat(fd, &file) == 0 && file.st_dev == kept_file.st_dev &&
         file.st_ino == kept_file.st_ino;
}

// Returns the descriptor of the earlier standard error, or -1 if no second report is needed. A
// child's report needs none, since its parent lives on to show what it has captured.
int second_output() noexcept {
  const int fd = kept_fd;
  if (fd < 0 || keeping_pid != getpid()) return -1;
  return is_kept_file(fd) && !is_kept_file(STDERR_FILENO) ? fd : -1;
}

// The message goes out in one write, so that the reports of several processes do not mix.
void print_message(std::uintptr_t address) noexcept {
  static constinit std::array<char, 4096> text{};
  std::size_t size = 0;
  const auto add = [&size](std::string_view part) {
    size += part.copy(text.data() + size, text.size() - size);
  };
  add("tensorlease: pid ");
  size = std::to_chars(text.data() + size, text.data() + text.size(), getpid()).ptr - text.data();
  if (const Origins origins = find_origins(address); origins.front() != nullptr) {
    add(" wrote to a tensor that it received from ");
    for (const char* origin : origins) {
      if (origin == nullptr) break;
      if (origin != origins.front()) add(" and from ");
      add(origin);
    }
    add(": every reader shares that memory, so copy the tensor before you change it");
  } else {
    add(" wrote outside the tensors that it holds: the pointer is stale, or out of bounds");
  }
  add(". TENSORLEASE_GUARD stops the process.\n");
  for (const int fd : {STDERR_FILENO, second_output()}) {
    [[maybe_unused]] const ssize_t written = write(fd, text.data(), size);
  }
}

void print_stack(const StackPrinter& printer) noexcept {
  printer.print();
  if (const int fd = second_output(); fd >= 0 && dup2(fd, STDERR_FILENO) >= 0) printer.print();
}

void report(std::uintptr_t address) noexcept {
  if (is_first(message_begun)) {
    print_message(address);
    is_message_done = true;
  }
  wait_until(wait_for_report_ms, [] { return is_message_done.load(); });
  const StackPrinter* printer = stack_printer;
  if (printer == nullptr) return;
  if (!printer->has_stack()) wait_until(wait_for_caller_ms, [] { return false; });
  if (is_first(stack_begun)) return print_stack(*printer);
  wait_until(wait_for_report_ms, [] { return false; });
}

// Returns the address that the thread was not allowed to access, or else 0. A later handler, such
// as Python's faulthandler, may pass a fault on by `raise`. The signal then has no address, but the
// kernel still puts that of the thread's last fault in the context.
std::uintptr_t refused_address(const siginfo_t& info, const ucontext_t& context) noexcept {
  if (info.si_code == SEGV_ACCERR) return reinterpret_cast<std::uintptr_t>(info.si_addr);
  if (info.si_code != SI_TKILL || info.si_pid != getpid()) return 0;
#if defined(__x86_64__)
  return static_cast<std::uintptr_t>(context.uc_mcontext.gregs[REG_CR2]);
#elif defined(__aarch64__)
  return context.uc_mcontext.fault_address;
#else
  static_cast<void>(context);
  return 0;
#endif
}

void reset_handler() noexcept {
  Action action{};
  action.sa_handler = SIG_DFL;
  sigaction(SIGSEGV, &action, nullptr);
}

// A positive code marks a fault, which happens again when the handler returns. A debugger or a core
// dump then shows the instruction itself.
void take_default_action(const siginfo_t& info) noexcept {
  reset_handler();
  if (info.si_code <= 0) raise(SIGSEGV);
}

void pass_on(const Action& previous, siginfo_t* info, void* context) {
  if (previous.sa_handler == SIG_IGN && info->si_code <= 0) return;
  if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) {
    return take_default_action(*info);
  }
  if ((previous.sa_flags & SA_RESETHAND) != 0) reset_handler();
  if ((previous.sa_flags & SA_SIGINFO) != 0) return previous.sa_sigaction(SIGSEGV, info, context);
  previous.sa_handler(SIGSEGV);
}

// A handler that we get in front of may itself pass signals on to our earlier handler. So each
// action that we replace has a handler of its own, or the two would call each other for ever.
constexpr std::size_t max_handlers = 32;
constinit std::array<Action, max_handlers> previous_actions{};
constinit std::size_t handler_count = 0;  // The fork gate guards this count.

template <std::size_t index>
void handle(int /*signal*/, siginfo_t* info, void* context) {
  const std::uintptr_t address = refused_address(*info, *static_cast<ucontext_t*>(context));
  if (!is_in_guarded_mapping(address)) return pass_on(previous_actions[index], info, context);
  report(address);
  take_default_action(*info);
}

constexpr auto handlers = []<std::size_t... index>(std::index_sequence<index...>) {
  return std::array{&handle<index>...};
}
(std::make_index_sequence<max_handlers>());

}  // namespace

void install_guard_handler() noexcept {
  const ForkGate gate;
  Action action{};
  sigaction(SIGSEGV, nullptr, &action);
  if (std::ranges::find(handlers, action.sa_sigaction) != handlers.end()) return;
  if (message_begun == getpid()) return;

  std::size_t index = 0;
  while (index < handler_count && (previous_actions[index].sa_handler != action.sa_handler ||
                                   previous_actions[index].sa_flags != action.sa_flags)) {
    ++index;
  }
  if (index == max_handlers) return;
  if (index == handler_count) previous_actions[handler_count++] = action;
  // With the same mask and flags, the previous handler runs as if the kernel had called it.
  action.sa_sigaction = handlers[index];
  action.sa_flags = static_cast<int>((action.sa_flags | SA_SIGINFO) & ~SA_RESETHAND);
  sigaction(SIGSEGV, &action, nullptr);
}

void set_stack_printer(const StackPrinter& printer) noexcept { stack_printer = &printer; }

void keep_standard_error() noexcept {
  const ForkGate gate;
  if (kept_fd >= 0 || fstat(STDERR_FILENO, &kept_file) != 0) return;
  keeping_pid = getpid();
  kept_fd = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

}  // namespace tensorlease::detail
