// SPDX-License-Identifier: Apache-2.0
// This file declares a handle on a program that a test runs.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "support/system.hpp"

namespace tensorlease::test {

/// Runs a program in its own process group, which is killed when this handle is destroyed.
class Program {
 public:
  explicit Program(std::vector<std::string> command);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  /// Returns the exit status, or 128 plus the signal that killed the program. Throws if the program
  /// does not end in time.
  [[nodiscard]] int wait() const;
  /// Returns all that the program has written so far.
  [[nodiscard]] std::string output() const;
  [[nodiscard]] std::string errors() const;

  [[nodiscard]] pid_t pid() const { return pid_; }
  /// Returns the live processes of the program's group whose names start with `prefix`, which can
  /// have at most 15 bytes.
  [[nodiscard]] std::vector<pid_t> processes(const std::string& prefix = "") const;

 private:
  Descriptor output_;
  Descriptor errors_;
  pid_t pid_ = 0;
};

/// Returns the path of a program built from examples/.
inline std::string example(const std::string& name) { return PROGRAMS_FOLDER "/" + name; }

}  // namespace tensorlease::test
