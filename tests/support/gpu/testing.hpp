// SPDX-License-Identifier: Apache-2.0
// This is the common header of the programs that `tensorlease_add_gpu_test` makes.
//
// The name of a suite decides how its tests run. With `MultiGpu` in it, they get two devices and
// the label `multi_gpu`. With `Simulated` in it, they use the simulation even beside a GPU.
#pragma once

#include <gtest/gtest.h>

#include "support/checks.hpp"
#include "support/child.hpp"
#include "support/cuda_sim/control.hpp"
#include "support/gpu/gpu.hpp"

/// Skips the test on a real driver.
#define SKIP_UNLESS_SIMULATED() \
  if (!::tensorlease::test::sim::active()) GTEST_SKIP() << "it needs the simulated driver"
