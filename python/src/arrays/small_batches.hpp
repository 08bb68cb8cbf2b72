// SPDX-License-Identifier: Apache-2.0
// Stacking small torch tensors without torch's kernels, whose dispatch costs more than the copy.
#pragma once

#include "arrays/arrays.hpp"

namespace tensorlease::python {

/// Returns the address of a torch tensor's elements if it is plain, on the host, and has the dtype,
/// the shape and the strides of `model`. It may also return null for such a tensor. It is defined
/// in torch.cpp.
const std::byte* torch_data_if_like(nb::handle tensor, const Elements& model);

/// Returns `torch.stack(samples)` in `domain`, or None unless `samples` is a list or a tuple of
/// small, plain and contiguous torch tensors of one dtype and shape.
nb::object stack_small(const Domain& domain, nb::handle samples);

/// Returns `collate(samples)`, where `collate` is torch's `default_collate`. If `rules` still
/// equals `known_rules`, this stacks flat dicts or tuples of small tensors by itself.
nb::object collate_small(const Domain& domain, nb::handle collate, nb::handle rules,
                         nb::handle known_rules, nb::handle samples);

}  // namespace tensorlease::python
