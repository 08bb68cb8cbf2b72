// SPDX-License-Identifier: Apache-2.0
// Checks a whole domain's file against the invariants of its layout. Nothing may be running in the
// domain meanwhile. Each check throws `Violation` for the first invariant that it finds broken.
#pragma once

#include <cstdint>
#include <set>
#include <stdexcept>

#include "tensorlease/core/region.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::test {

class Violation : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

template <typename... Parts>
void require(bool holds, const Parts&... complaint) {
  if (!holds) throw Violation(detail::cat(complaint...));
}

/// Returns whether a message of any channel holds a storage.
bool has_message_hold(const detail::Region& region);
/// Returns whether any member has the writer word of a topic or a catalog entry.
bool has_writer(const detail::Region& region);
/// Returns whether a member that has not been reaped has a claim in any cache.
bool has_claim(const detail::Region& region);

/// Checks what must be true of every cache after a writer or a repair has had the cold lock.
/// Returns the hold words of the caches' entries.
std::set<std::uint64_t> audit_caches(const detail::Region& region);

/// Checks what must be true of the heap, the tables and the chunks whenever the cold lock is free.
void audit_structure(const detail::Context& context);
/// Also checks what must be true once the dead have been reaped and their named objects repaired.
void audit_recovered(const detail::Context& context);
/// Also checks what must be true once everything has been dropped and the domain trimmed.
void audit_empty(const detail::Context& context);

}  // namespace tensorlease::test
