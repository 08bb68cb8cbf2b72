// SPDX-License-Identifier: Apache-2.0
// Counts the bytes of arrays that the module copies into or out of a domain, for `loader.stats()`.
#pragma once

#include <cstdint>

namespace tensorlease::python {

/// The bytes that this thread has copied.
inline thread_local std::uint64_t copied_bytes = 0;

/// A loader's worker sets this, so that a batch's bytes are counted before the batch can arrive.
inline void (*on_copied_bytes)(std::uint64_t bytes) noexcept = nullptr;

/// Every copy of an array's elements calls this. It does not need the GIL.
inline void count_copied_bytes(std::uint64_t bytes) noexcept {
  copied_bytes += bytes;
  if (on_copied_bytes != nullptr) on_copied_bytes(bytes);
}

}  // namespace tensorlease::python
