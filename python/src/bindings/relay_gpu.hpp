// SPDX-License-Identifier: Apache-2.0
// The GPU work of a relay, which runs on streams that belong to the calling thread.
#pragma once

#include "bindings/bindings.hpp"

namespace tensorlease::python {

/// Returns a row-major copy of a GPU tensor, on the same GPU. The copy is complete.
Tensor compact_on_relay_stream(const Domain& domain, const Tensor& tensor);

void bind_relay_gpu(nb::module_& module);

}  // namespace tensorlease::python
