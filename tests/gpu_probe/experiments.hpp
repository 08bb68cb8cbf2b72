// SPDX-License-Identifier: Apache-2.0
// This file declares the experiments that questions.cpp takes from other files.
#pragma once

#include "gpu_probe/probe.hpp"

namespace tensorlease::test::probe {

void calls_that_hold_the_drivers_lock();
void calls_beside_a_capture();
void costs_of_context_events();
void a_lock_whose_holder_had_forked(bool child_drops_uvm);

}  // namespace tensorlease::test::probe
