// SPDX-License-Identifier: Apache-2.0
// The Python object that owns the private block in which a large numpy array has arrived.
#pragma once

#include "objects.hpp"
#include "tensorlease/storage.hpp"

namespace tensorlease::python {

/// Makes a private block of `storage`, which nobody else may use, and returns its owner. The
/// owner's buffer is `bytes`, which lie in the storage. Returns null if the caller must copy them:
/// they are few, or this process has enough blocks.
nb::object own_as_private_block(const Storage& storage, std::string_view bytes);

void bind_block_owner(nb::module_& module);

}  // namespace tensorlease::python
