// SPDX-License-Identifier: Apache-2.0
// The lists of read-only mappings and of guarded handles, which a signal handler can search.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tensorlease::detail {

struct LocalHold;

void add_guarded_mapping(const std::byte* start, std::uint64_t size);
/// Does nothing if the mapping is not listed.
void remove_guarded_mapping(const std::byte* start) noexcept;

/// Does for a guarded handle what `Member::drop` does for any other.
void drop_guarded(LocalHold& local) noexcept;

/// The first few channels that have delivered a storage. The unused places are null.
using Origins = std::array<const char*, 4>;

/// These two functions are async-signal-safe. The second looks only at handles that are alive.
bool is_in_guarded_mapping(std::uintptr_t address) noexcept;
Origins find_origins(std::uintptr_t address) noexcept;

}  // namespace tensorlease::detail
