// SPDX-License-Identifier: Apache-2.0
// The mapping of a large file that is mostly holes.
#pragma once

#include <cstdint>

namespace tensorlease::detail {

enum class Access : std::uint8_t { read_only, read_write };

/// Maps a whole file, shared, or throws `DomainError`. The caller unmaps it. Reading a
/// hole commits a page, so the mapping is hidden from the tools that would read all of it: core
/// dumps, `mlockall(MCL_FUTURE)` and valgrind's leak check. If possible, the mapping starts on a
/// multiple of the chunk size, which huge pages need.
void* map_sparse_file(int fd, std::uint64_t size, Access access);

}  // namespace tensorlease::detail
