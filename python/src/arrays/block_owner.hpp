// SPDX-License-Identifier: Apache-2.0
// The Python object that owns the private block under a large numpy array.
#pragma once

#include "objects.hpp"
#include "tensorlease/ipc/private_block.hpp"

namespace tensorlease::python {

/// Makes a private block of `storage`, which nobody else may use, and returns its owner. The
/// owner's buffer is `bytes`, which lie in the storage. Returns null if the caller must copy them:
/// they are few, or this process has enough blocks.
nb::object own_as_private_block(const Storage& storage, std::string_view bytes);

/// Returns an owner that has no block yet.
nb::object make_block_owner();
/// Makes such an owner free `block` as it ends. Its buffer is then the whole block.
void give_block(nb::handle owner, const detail::PrivateBlock& block) noexcept;

void bind_block_owner(nb::module_& module);

}  // namespace tensorlease::python
