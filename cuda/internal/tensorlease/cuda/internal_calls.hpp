// SPDX-License-Identifier: Apache-2.0
// The calls that the Python module needs beyond tensorlease/cuda.hpp. They are no public API.
#pragma once

#include <cstdint>

#include "tensorlease/cuda.hpp"

namespace tensorlease::detail {

/// Returns a new non-blocking stream, which lasts as long as the process. Naming it for a tensor
/// leaves the program's streams alone: `Tensor::data` never picks it, and a send does not follow
/// its work, for which the caller must wait first. An event from `cuda::record_event` does follow
/// it.
TENSORLEASE_API cuda::Stream private_stream(int device);

/// Throws what a send from `stream` would throw during a guarded capture. Call this before queueing
/// a copy for a send, which every replay of the graph would repeat into recycled memory.
TENSORLEASE_API void check_can_send(int device, cuda::Stream stream);

/// Returns whether some tensor that this process has sent still waits for its queued work.
TENSORLEASE_API bool has_pending_sends();

// The next calls serve another allocator of device memory. They cover all of this process's
// domains, and do nothing in a process in which this library has not used a GPU.

enum class Urgency : std::uint8_t {
  keep_alives,    ///< The allocator wants only the memory that receivers have dropped.
  tidying,        ///< The allocator is emptying its cache, and waits for no GPU.
  out_of_memory,  ///< An allocation has failed, so it pays to wait for queued work.
};

/// Does as much of `cuda::collect` as `urgency` asks for, and leaves host memory pinned.
TENSORLEASE_API void give_back_device_memory(Urgency urgency);
/// Returns a number that changes whenever this library may have given device memory back.
TENSORLEASE_API std::uint64_t device_memory_give_backs() noexcept;
/// Destroys the keep-alives whose memory could serve an allocation of `size` bytes. It returns at
/// once for a small size.
TENSORLEASE_API void reclaim_before_allocating(std::size_t size) noexcept;
/// Asks other processes to close the `cudaMalloc` block at `base`, which its owner is about to
/// free. If they do not do so at once, returns true: the library then frees the block when they
/// have. The call destroys no keep-alive, so the owner may hold its own locks.
TENSORLEASE_API bool take_over_free(const void* base) noexcept;

}  // namespace tensorlease::detail
