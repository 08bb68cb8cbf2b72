// SPDX-License-Identifier: Apache-2.0
// Reading and making the capsules in which Python's libraries exchange DLPack tensors.
#pragma once

#include <memory>

#include "arrays/arrays.hpp"

namespace tensorlease::python {

/// Returns the elements of a DLPack tensor, or nothing if they are in neither host nor CUDA memory.
std::optional<Elements> elements_of(const DLTensor& view);

/// Does the same for a capsule, which stays unconsumed and so goes on owning the memory.
std::optional<Elements> elements_in_capsule(nb::handle capsule);

/// Takes the DLPack tensor out of a capsule, or returns null if there is none. Unlike a Python
/// object, the result may be dropped on any thread.
std::shared_ptr<void> consume_capsule(nb::handle capsule);

/// Does `cuda::use_on` without the GIL, since the first use may have to ask the tensor's producer.
void open_on(const Tensor& tensor, cuda::Stream stream);

/// Makes a capsule, which is a versioned one if `flags` are given.
nb::object make_capsule(Tensor tensor, std::optional<std::uint64_t> flags, cuda::Stream stream);

/// Makes a capsule of a host tensor at a page-locked address. When the consumer drops the tensor,
/// its hold lasts until the work that this process has queued on any device is done.
nb::object make_pinned_capsule(Tensor tensor, int device);

}  // namespace tensorlease::python
