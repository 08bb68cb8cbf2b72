// SPDX-License-Identifier: Apache-2.0
// Poison, with which a guarded member fills the memory that it allocates or frees.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tensorlease/core/holds.hpp"

namespace tensorlease::detail {

/// Sets every bit, which makes a float NaN and a signed integer -1.
void poison(std::byte* start, std::uint64_t size) noexcept;

/// Poisons a storage of kind `data` if it has no hold but `own`, which the caller will release.
void poison_if_last(const Region& region, Hold own) noexcept;

/// Poisons the start of a storage of kind `data` that the caller has retired under the cold lock.
void poison_retired(const Region& region, const StorageRecord& record) noexcept;

}  // namespace tensorlease::detail
