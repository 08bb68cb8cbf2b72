// SPDX-License-Identifier: Apache-2.0
// What `doctor` really does, to show what reading limits cannot: a sandbox may refuse a system
// call, or accept it and do something else.
#pragma once

#include <vector>

#include "inspect/doctor.hpp"

namespace tensorlease::cli {

/// Tries locks, giving memory back, a domain and a fork. Call it before the GPU is used.
std::vector<CheckResult> test_host(const DomainOptions& options);

/// Having no GPU is no problem.
std::vector<CheckResult> test_gpus();

}  // namespace tensorlease::cli
