// SPDX-License-Identifier: Apache-2.0
// Keeps a forked child from holding its parent's address space through NVIDIA's driver.
#pragma once

namespace tensorlease::detail {

/// Puts /dev/null over each descriptor of /dev/nvidia-uvm. Only the fork handler calls this, in the
/// child, so it is async-signal-safe.
///
/// The driver keeps the address space of a process that has started CUDA, and lets its kernels run,
/// until the last copy of that descriptor is closed. A member's liveness lock lasts as long as its
/// address space, so a child with a copy would keep its dead parent alive. The child loses nothing,
/// since it cannot use CUDA.
void drop_gpu_descriptors_in_child() noexcept;

}  // namespace tensorlease::detail
