// SPDX-License-Identifier: Apache-2.0
// A worker: a process that passes tensors along the routes until it is killed.
#pragma once

#include "stress/fault_injection.hpp"

namespace tensorlease::cli {

/// Joins the storm's domain and works until the storm finishes.
void run_worker(Storm& storm, std::uint32_t worker, const FaultPlan& plan);

/// Counts an error unless `status`, from `waitpid`, is that of a process that exited with status 0.
void check_exit(const Storm& storm, pid_t pid, int status);

}  // namespace tensorlease::cli
