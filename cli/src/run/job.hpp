// SPDX-License-Identifier: Apache-2.0
// `Job`, which runs a user's command for `run` and for `stress`.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

#include "commands.hpp"
#include "run/processes.hpp"
#include "run/signals.hpp"

namespace tensorlease::cli {

struct JobOptions {
  UserCommand command;
  std::string domain;  ///< The command finds this name in TENSORLEASE_DOMAIN.
  std::uint64_t restarts = 0;
  bool output_to_stderr = false;
  /// What the command leaves behind runs on until `Job::end`, so that it can be inspected.
  bool keeps_orphans = false;
};

/// Returns a name for a domain that nobody else uses.
std::string new_domain_name(const char* prefix);

/// How the command's last run ended.
struct Outcome {
  int exit_code = 0;
  int signal = 0;
  bool started = true;  ///< This is false if the command could not be executed.

  /// Returns the status as a shell reports it.
  [[nodiscard]] int status() const { return signal != 0 ? 128 + signal : exit_code; }
  /// Returns text such as "exited with status 3".
  [[nodiscard]] std::string describe() const;
  static Outcome of(int wait_status);
};

/// A command and all its descendants. They run below the subreaper, which is a child of this
/// process and has no other children, so it can tell them from every other process. It also ends
/// them if this process is killed.
class Job {
 public:
  /// Forks the subreaper. Call this before opening a domain, or the subreaper would be a member.
  explicit Job(const JobOptions& options);
  /// Ends the job, and waits for it.
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  /// Starts the command. From now on, signals to this process are passed on by `wait`.
  void start();
  /// Passes signals on, and returns when there is news or `timeout` has passed.
  void wait(Timeout timeout);
  /// Ends the command and what it has left behind, with SIGTERM and then SIGKILL.
  void end();

  /// Returns the process from which all of the job's processes descend, unless it has ended.
  [[nodiscard]] std::optional<Process> subreaper() const;
  /// Returns the pid of the command's first process, or 0 before it has started.
  [[nodiscard]] pid_t first_pid() const { return first_pid_; }
  [[nodiscard]] const std::optional<Outcome>& outcome() const { return outcome_; }
  /// Returns whether the subreaper has ended. There is an outcome by then.
  [[nodiscard]] bool is_over() const { return subreaper_ == 0; }
  /// Returns whether a signal has asked this process to end.
  [[nodiscard]] bool was_interrupted() const { return was_interrupted_; }

 private:
  void request(int what);

  detail::Fd socket_;
  pid_t subreaper_ = 0;
  pid_t first_pid_ = 0;
  std::optional<SignalReader> signals_;
  std::optional<Outcome> outcome_;
  bool was_interrupted_ = false;
};

}  // namespace tensorlease::cli
