// SPDX-License-Identifier: Apache-2.0
// Makes a worker yield, sleep, stop and die in the runtime's critical windows. Signals from outside
// almost never land in those windows, so the worker sends them to itself.
#pragma once

#include <cstdint>

#include "stress/storm.hpp"

namespace tensorlease::cli {

/// How and when one worker is to be killed.
struct FaultPlan {
  KillMethod kill_method = KillMethod::none;
  std::int64_t windows = 0;  ///< How many critical windows the worker passes first.
  std::uint64_t seed = 0;
};

/// Hooks the critical windows of this process. Call this before starting a thread.
void inject_faults(Storm& storm, WorkerState& worker, const FaultPlan& plan);
/// The calling thread's state, which each thread of a worker sets when it starts.
inline thread_local ThreadState* own_thread = nullptr;

}  // namespace tensorlease::cli
