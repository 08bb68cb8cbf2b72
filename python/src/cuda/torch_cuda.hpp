// SPDX-License-Identifier: Apache-2.0
// Living with torch's CUDA allocator, without linking libtorch. Each section names the file that
// defines it.
#pragma once

#include <memory>

#include "objects.hpp"

namespace tensorlease::python {

// allocator_hooks.cpp: what the allocator does when memory is short.

/// Gives the allocator this library's idle memory before a large allocation and after a failed one,
/// and keeps it from freeing a block that is imported. Returns false if this build of torch
/// does not allow both.
bool hook_torch_cuda_allocator() noexcept;

// allocation_leases.cpp: keeping an allocation, whatever becomes of its storage.

/// Returns an owner of the memory that a tensor's storage has now. The memory stays allocated when
/// the storage is resized or destroyed. Throws `NotExportable` if this torch is laid out otherwise.
std::shared_ptr<void> lease_allocation(nb::handle tensor);

/// If `tensor` has been leased, makes the tensor `empty` look to torch's allocator as `tensor` did
/// before, and returns true. `empty` must have no memory, and is good only for `record_stream`.
bool stand_in_for_leased(nb::handle empty, nb::handle tensor);

}  // namespace tensorlease::python
