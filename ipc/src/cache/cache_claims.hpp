// SPDX-License-Identifier: Apache-2.0
// The claims by which one thread of all members computes a missing key, while the others wait.
//
// A claim is taken under the cold lock, and only while the key has no value. Its owner puts the
// value first, and then releases the claim with no lock. A claim names its owner, so it needs no
// repair: whoever waits for it finds the owner dead, and frees it.
//
// A put, a removal or a clearing marks the key's claims as outdated, and their results are then not
// kept. Such a result may come from the very data whose change the caller is announcing. So a
// caller that gives up waiting takes a second claim on the key, if it wants its own result kept.
//
// A computation may ask for other keys. While its thread waits, its claims name the claim that it
// waits for. A thread whose wait would close a cycle of those computes without a claim instead.
//
// A claim has the key's hash and not the key. If two keys had the same 64 bits, one would merely
// wait for the other.
#pragma once

#include <boost/core/noncopyable.hpp>

#include <cstdint>
#include <optional>
#include <vector>

#include "cache/cache_table.hpp"
#include "tensorlease/ipc/cache_lookup.hpp"

namespace tensorlease::detail {

struct ClaimAttempt {
  enum class Result : std::uint8_t {
    taken,
    busy,     ///< Another thread has the claim.
    circular  ///< This thread has the claim already, or the claim waits for one of this thread's.
  };

  Result result;
  ClaimRef ref;
};

/// Marks the calling thread's claims as waiting for another claim, while this object exists.
class ClaimWait : boost::noncopyable {
 public:
  ClaimWait(const CacheTable& table, const Transaction& transaction, ClaimRef awaited);
  ~ClaimWait();

  /// Returns whether the awaited claim's index has been taken anew, which removes the marks.
  [[nodiscard]] bool is_cancelled() const noexcept {
    return !own_claims_.empty() && own_claims_.front()->awaited == 0;
  }

 private:
  std::vector<CacheClaim*> own_claims_;
};

/// Takes the claim on a key, or returns the claim that is in the way. Throws `LimitError` if every
/// claim is in use.
ClaimAttempt try_claim(const CacheTable& table, const Transaction& transaction, std::uint64_t hash);
/// Takes a claim on a key, whatever other claims the key has. Throws as `try_claim` does.
ClaimAttempt add_claim(const CacheTable& table, const Transaction& transaction, std::uint64_t hash);
/// Outdates the claims on `hash`, or without a hash every claim.
void outdate_claims(const CacheTable& table, const Transaction& transaction,
                    std::optional<std::uint64_t> hash) noexcept;
/// Returns whether this member has the claim, and the claim is not outdated.
bool is_current(const CacheTable& table, const Transaction& transaction, ClaimRef ref) noexcept;
/// Returns whether another's claim on `hash` has ended, and ends the claim if its owner is dead.
bool has_claim_ended(const CacheTable& table, ClaimRef ref, std::uint64_t hash) noexcept;
void release_claim(const CacheTable& table, ClaimRef ref) noexcept;

}  // namespace tensorlease::detail
