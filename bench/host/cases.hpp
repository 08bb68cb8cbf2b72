// SPDX-License-Identifier: Apache-2.0
// This file declares the cases of the host suite.
#pragma once

#include "support/suite.hpp"

// docs/reference/benchmarks.md gives the method of each case.
namespace bench {

Measurement handoff_small();
Measurement handoff_large();
Measurement sleeping_wake();
Measurement sleeping_idle();
Measurement stream();
Measurement contention();
Measurement live_tensors();
Measurement random_log_uniform();
Measurement random_uniform();

}  // namespace bench
