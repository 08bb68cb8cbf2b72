// SPDX-License-Identifier: Apache-2.0
// The process that starts, kills, stops and replaces the workers.
#pragma once

#include "stress/storm.hpp"

namespace tensorlease::cli {

/// The supervisor's handle to the spawner. The spawner is small, has one thread and is no member,
/// so it forks quickly and its children have to join the domain. It dies with the thread that
/// started it, and the workers die with it.
class Spawner : boost::noncopyable {
 public:
  /// Starts the spawner. Call this before opening the domain.
  explicit Spawner(Storm& storm);
  ~Spawner() { kill(); }

  /// The spawner ends after the last worker, and the last child of a worker, has ended.
  [[nodiscard]] bool has_ended();
  void kill();

 private:
  Storm& storm_;
  pid_t pid_;
};

}  // namespace tensorlease::cli
