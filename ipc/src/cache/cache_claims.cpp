// SPDX-License-Identifier: Apache-2.0
// Taking, watching and releasing claims, as cache_claims.hpp describes.
#include "cache/cache_claims.hpp"

namespace tensorlease::detail {

namespace {

std::uint32_t number_of_this_thread() noexcept {
  static constinit std::atomic<std::uint32_t> threads_seen{0};
  static const thread_local std::uint32_t number = threads_seen.fetch_add(1);
  return number;
}

std::span<CacheClaim> used_claims(const CacheTable& table) noexcept {
  return std::span(table.control.claims).first(table.body.claims_used);
}

bool is_own(const CacheClaim& claim, const Transaction& transaction) noexcept {
  return claim.owner.load() == transaction.self && claim.thread == number_of_this_thread();
}

// Returns whether a claim is the calling thread's, or waits for one of those, directly or not.
bool leads_to_caller(const CacheTable& table, const Transaction& transaction,
                     std::uint32_t index) noexcept {
  for (std::uint32_t left = table.body.claims_used; left > 0; --left) {
    const CacheClaim& claim = table.control.claims[index];
    if (is_own(claim, transaction)) return true;
    const std::uint32_t awaited = claim.awaited;
    if (awaited == 0 || !is_live(table.region, claim.owner.load())) break;
    index = awaited - 1;
  }
  return false;
}

}  // namespace

ClaimWait::ClaimWait(const CacheTable& table, const Transaction& transaction, ClaimRef awaited) {
  for (CacheClaim& claim : used_claims(table)) {
    if (is_own(claim, transaction)) own_claims_.push_back(&claim);
  }
  for (CacheClaim* claim : own_claims_) {
    claim->awaited.overwrite(static_cast<std::uint16_t>(awaited.index + 1));
  }
}

// This needs no lock, because only the calling thread releases these claims.
ClaimWait::~ClaimWait() {
  for (CacheClaim* claim : own_claims_) claim->awaited.overwrite(0);
}

ClaimAttempt try_claim(const CacheTable& table, const Transaction& transaction,
                       std::uint64_t hash) {
  using Result = ClaimAttempt::Result;
  for (std::uint32_t index = 0; index < table.body.claims_used; ++index) {
    const CacheClaim& claim = table.control.claims[index];
    const HoldWord owner = claim.owner.load();
    if (is_live(table.region, owner) && claim.hash.load() == hash) {
      const bool is_circular = leads_to_caller(table, transaction, index);
      return {is_circular ? Result::circular : Result::busy, {index, owner}};
    }
  }
  return add_claim(table, transaction, hash);
}

ClaimAttempt add_claim(const CacheTable& table, const Transaction& transaction,
                       std::uint64_t hash) {
  const std::uint32_t used = table.body.claims_used;
  std::uint32_t free = 0;
  while (free < used && is_live(table.region, table.control.claims[free].owner.load())) ++free;
  if (free == table.control.claims.size()) {
    throw LimitError(cat(free, " keys are being computed, which is the limit"));
  }

  // Those who waited for the earlier claim at this index may not have woken yet.
  for (CacheClaim& waiting : used_claims(table)) {
    if (waiting.awaited == free + 1) waiting.awaited.overwrite(0);
  }
  // The owner is written last, so a death before then leaves the claim free.
  CacheClaim& claim = table.control.claims[free];
  table.body.claims_used.overwrite(std::max(used, free + 1));
  claim.hash.store(hash);
  claim.thread.overwrite(number_of_this_thread());
  claim.awaited.overwrite(0);
  claim.is_outdated.overwrite(false);
  claim.owner.store(transaction.self);
  critical_window();
  return {ClaimAttempt::Result::taken, {free, transaction.self}};
}

void outdate_claims(const CacheTable& table, const Transaction& /*transaction*/,
                    std::optional<std::uint64_t> hash) noexcept {
  for (CacheClaim& claim : used_claims(table)) {
    if (claim.owner.load() && (!hash || claim.hash.load() == *hash))
      claim.is_outdated.overwrite(true);
  }
}

bool is_current(const CacheTable& table, const Transaction& transaction, ClaimRef ref) noexcept {
  return ref.owner == transaction.self && !table.control.claims[ref.index].is_outdated;
}

bool has_claim_ended(const CacheTable& table, ClaimRef ref, std::uint64_t hash) noexcept {
  const CacheClaim& claim = table.control.claims[ref.index];
  if (claim.owner.load() != ref.owner || claim.hash.load() != hash) return true;
  if (!reap_if_dead(table.region, ref.owner)) return false;
  // A dead owner that is in quarantine is not reaped yet, so its claim would still count.
  release_claim(table, ref);
  return true;
}

void release_claim(const CacheTable& table, ClaimRef ref) noexcept {
  critical_window();
  table.control.claims[ref.index].owner.compare_exchange_strong(ref.owner, HoldWord());
  critical_window();
  table.body.claim_released.notify_all();
}

}  // namespace tensorlease::detail
