// SPDX-License-Identifier: Apache-2.0
// This file declares the worker processes of a benchmark, and the checks that they use.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace bench {

/// Throws `std::runtime_error(failure)` unless `ok`.
void check(bool ok, const char* failure);
/// Throws `std::system_error` with `errno` unless `ok`.
void check_call(bool ok, const char* call);

/// Returns a name that no other call and no other live process gets.
std::string unique_name();

/// `await_event` throws this type for SIGINT, SIGTERM, SIGHUP or SIGPIPE.
struct Interrupted {
  int signal = 0;
};

/// Blocks the signals of `Interrupted`, in this process and its workers. They then arrive as
/// exceptions, so that destructors stop the children.
void defer_interrupts();
/// Sleeps until a child ends or `limit` passes, or throws `Interrupted`.
void await_event(std::chrono::milliseconds limit);

/// A child is a forked process that runs `body`. It is sent `stop_signal` if this object or this
/// process ends first, and is killed if it ignores the signal.
class Child {
 public:
  Child(const std::function<void()>& body, int stop_signal);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  /// Returns the child's wait status, or nothing while the child runs.
  std::optional<int> status();

 private:
  pid_t pid_ = -1;
  int stop_signal_;
  std::optional<int> status_;
};

/// Selects among the first two cores that this process may use.
enum class Cores : std::uint8_t { first, second, both };

struct Worker {
  Cores cores;
  std::function<void()> body;
};

/// Runs each worker in its own process and waits for them all. If a worker fails or they take too
/// long, this function kills the rest and throws, so workers need no deadlines of their own.
void run_workers(const std::vector<Worker>& workers);

}  // namespace bench
