// SPDX-License-Identifier: Apache-2.0
// The canonical torch storage of each range of shared bytes, which is the oldest that is alive.
//
// As in torch.multiprocessing, a tensor that is received in place lies on the storage object that
// the process already has for its bytes. The table refers to the storages weakly. It is native
// because each such send and receive uses it, and a `WeakValueDictionary` costs more than either.
#pragma once

#include "arrays/arrays.hpp"

namespace tensorlease::python {

/// Makes a torch tensor's storage, which has the `size` bytes at `start`, the canonical storage of
/// those bytes, unless they have one.
void note_storage_of(nb::handle tensor, const std::byte* start, std::size_t size);

/// Makes a torch tensor like `view`, on the canonical storage of the `size` bytes that begin at
/// `offset` in its host storage. The view must lie within them, at a whole number of elements.
nb::object make_on_canonical_storage(const Tensor& view, std::size_t offset, std::size_t size);

/// Adds what `tensorlease._torch.storages` needs to the native module.
void bind_canonical_storages(nb::module_& module);

}  // namespace tensorlease::python
