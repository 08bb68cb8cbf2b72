// SPDX-License-Identifier: Apache-2.0
// This file declares a view, which is the memory that one piece of queued work reads or writes.
#pragma once

#include <initializer_list>

#include "support/cuda_sim/memory.hpp"
#include "support/cuda_sim/streams.hpp"

// Other processes order these accesses too, which ThreadSanitizer cannot see.
#define TOUCHES_SHARED_MEMORY __attribute__((no_sanitize("thread"), noinline))

namespace cuda_sim {

/// A piece is a run of adjacent bytes in the host's memory, which are stored XORed with `mask`.
struct Piece {
  const Range* range;  // This is null for pageable memory.
  std::uint8_t* data;
  std::size_t size;
  std::uint8_t mask;
};

struct View {
  std::vector<Piece> pieces;
  bool written = false;
};

enum class Access { read, write };
/// The copy engine reaches every device's memory, and registered memory by its host address.
inline constexpr int copy_engine = -1;

/// Returns nothing unless `device` has this access to all the bytes.
std::optional<View> view_of(CUdeviceptr address, std::size_t size, Access access, int device);

/// Queues `step`, which uses the views.
void enqueue(Stream& stream, std::initializer_list<const View*> views, std::function<bool()> step);

}  // namespace cuda_sim
