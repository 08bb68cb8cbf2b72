// SPDX-License-Identifier: Apache-2.0
// The checks of `doctor` that really use a feature. Reading limits is not enough, because a sandbox
// may refuse a system call, or accept it and do something else.
#pragma once

#include <vector>

#include "inspect/doctor.hpp"

namespace tensorlease::cli {

/// Tests locks, giving memory back, a domain and a fork. Call this function before the GPU is used.
std::vector<CheckResult> test_host(const DomainOptions& options);

/// Tests each GPU. A machine without a GPU passes.
std::vector<CheckResult> test_gpus();

}  // namespace tensorlease::cli
