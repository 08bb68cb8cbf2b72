// SPDX-License-Identifier: Apache-2.0
// Copying and sharing arrays, on GPUs too.
#pragma once

#include <optional>

#include "arrays/arrays.hpp"

namespace tensorlease::python {

/// The number of the GPU that None, a string or a `torch.device` names. Nothing for the host.
std::optional<int> parse_device(nb::handle device, Library library);

/// A copy of `array` in `domain`: on `device` or, if that is None, where `array` is.
Tensor copy_array(const Domain& domain, nb::handle array, nb::handle device);

/// Another library's GPU array, with no copy. It is kept alive for as long as anyone holds it.
Tensor share_array(const Domain& domain, nb::handle array);

}  // namespace tensorlease::python
