// SPDX-License-Identifier: Apache-2.0
// Declares the switch of the stepping tests' own `memcmp`, `memmove`, `memcpy` and `memset`.
#pragma once

#include <cstddef>

namespace tensorlease::test {

/// Leaves every call that does not touch this mapping to libc. Such calls differ from run to run,
/// and must not count as passes of an instruction that also touches shared memory.
void replace_memory_functions_only_in(const void* mapping, std::size_t size);

}  // namespace tensorlease::test
