// SPDX-License-Identifier: Apache-2.0
// Finds the children and the descendants of a process in /proc.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "tensorlease/core/fd.hpp"

namespace tensorlease::cli {

inline constexpr const char* let_finish_variable = "TENSORLEASE_LET_FINISH";

/// A process, held by a descriptor of its folder in /proc. The descriptor is a pidfd, so it never
/// comes to mean another process that has the same pid.
class Process {
 public:
  /// Throws `DomainError` if /proc does not show this process.
  static Process self();

  /// These two calls return processes in the order of their pids, and include zombies.
  [[nodiscard]] std::vector<Process> children() const;
  [[nodiscard]] std::vector<Process> descendants() const;

  /// Returns the pid in the pid namespace of `viewer`, which must be an ancestor.
  [[nodiscard]] pid_t pid_for(const Process& viewer) const {
    return pids_.at(viewer.pids_.size() - 1);
  }
  /// Returns the pid that the process gets from `getpid`.
  [[nodiscard]] pid_t own_pid() const { return pids_.back(); }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool was_zombie() const { return state_.starts_with('Z'); }
  [[nodiscard]] bool was_stopped() const { return state_.starts_with('T'); }
  /// Returns whether the process was started with `let_finish_variable` set to 1.
  [[nodiscard]] bool must_finish() const;

  /// Returns a file of the process's folder, or an empty string if it cannot be read.
  [[nodiscard]] std::string read(const char* file) const;
  /// Returns false if the process is gone, or has become another user's. Throws `DomainError` if
  /// the kernel cannot signal through a pidfd.
  bool signal(int number) const;  // NOLINT(modernize-use-nodiscard)

 private:
  class Table;
  static std::optional<Process> open(const std::string& folder);

  detail::Fd folder_;
  std::vector<pid_t> pids_;  // There is one for each namespace, from that of /proc inwards.
  pid_t parent_ = 0;
  std::string name_;
  std::string state_;
};

}  // namespace tensorlease::cli
