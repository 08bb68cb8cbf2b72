// SPDX-License-Identifier: Apache-2.0
// Interrupts one member at every step of an operation, each time in a new domain, and then audits
// the domain.
#pragma once

#include <cstdint>
#include <functional>

#include "proof/actor.hpp"

namespace tensorlease::test {

using Script = std::function<void(Actor&)>;

/// A scenario has the scripts of two members, the victim and the survivor. They run in this order.
struct Scenario {
  std::uint64_t chunks = 1;
  QueueOptions queue = {.capacity = 3};
  std::optional<TopicOptions> topic = {};
  std::optional<CacheOptions> cache = {};
  Script prepare = [](Actor&) {};  ///< The victim runs this.
  Script arrange = [](Actor&) {};  ///< The survivor runs this.
  Script act = {};                 ///< The victim runs this, and is interrupted.
  Script rival = {};               ///< The survivor runs this while the victim is stopped.
  /// The survivor runs this once, after an act without interruption, to check that the act took the
  /// path that the scenario is for.
  Script confirm = [](Actor&) {};
};

/// Kills the victim around each of its writes and system calls. Then stops it before each step that
/// a rival could affect or notice, runs the rival, and lets it go on. Prints the counts, and throws
/// `Violation`, naming the step, at the first failure.
void explore(const Scenario& scenario);

}  // namespace tensorlease::test
