// SPDX-License-Identifier: Apache-2.0
// How storages begin and end: giving a slot an extent, and collecting those that nobody holds.
#pragma once

#include <cstdint>

#include "memory/heap.hpp"
#include "tensorlease/core/holds.hpp"

namespace tensorlease::detail {

/// Prepares a new file: the heap, and the domain's own scope.
void format_registry(const Context& context);

/// Commits the registry pages that the next storage may need, so that they rarely have to be
/// committed under the cold lock. Throws `OutOfPages`.
void reserve_records(const Region& region);

/// Makes a storage at `fit`, held by the caller, and commits the transaction. Returns an empty hold
/// if no slot is left. The storage's pages may not be committed yet.
Hold create_storage(Transaction& transaction, Fit fit, std::uint64_t size);

/// Frees the unheld storages among the next `budget` slots. Returns whether another live member
/// had produced any of them.
bool collect_some(const Context& context, std::uint64_t budget);
/// Ends the named objects that nobody has open.
void collect_objects(const Context& context);
/// Frees every storage that nobody holds, and merges all free extents that are neighbours.
void collect_all(const Context& context);
/// Among the next `budget` slots, frees the storages that have been unheld, and not recycled, for
/// `min_age` ticks.
void collect_idle(const Context& context, std::uint64_t budget, std::uint32_t min_age);

}  // namespace tensorlease::detail
