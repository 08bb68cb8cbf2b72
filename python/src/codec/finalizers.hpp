// SPDX-License-Identifier: Apache-2.0
// Finding out whether dropping an object would run the program's code.
#pragma once

#include "objects.hpp"

namespace tensorlease::python {

/// Returns whether an object that would end with the caller's reference to `root` has a finalizer
/// or a weak reference. Such code might write to an array just before the array is freed. It also
/// returns true if `root` has another reference, and so could end at any time.
bool would_run_finalizers(nb::handle root);

}  // namespace tensorlease::python
