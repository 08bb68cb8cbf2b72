// SPDX-License-Identifier: Apache-2.0
// Counts the occasions on which this process may have given device memory back.
#pragma once

#include <atomic>
#include <cstdint>

namespace tensorlease::detail {

/// This is raised after keep-alives have been destroyed, a block freed, or an import closed.
inline constinit std::atomic<std::uint64_t> give_back_count{0};

}  // namespace tensorlease::detail
