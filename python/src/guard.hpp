// SPDX-License-Identifier: Apache-2.0
// The Python side of `TENSORLEASE_GUARD`.
#pragma once

#include "objects.hpp"

namespace tensorlease::python {

/// Makes sure that a write to a guarded tensor is reported with its Python stack, also in a
/// loader's worker. Call this before such a tensor reaches the program.
void prepare_guard_reports();

void bind_guard(nb::module_& module);

}  // namespace tensorlease::python
