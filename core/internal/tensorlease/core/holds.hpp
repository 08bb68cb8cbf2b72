// SPDX-License-Identifier: Apache-2.0
// The protocol of holds. Only adding an overflow block takes the cold lock.
//
// A word changes in three ways. Anyone may CAS a zero or stale word. Its live owner may overwrite
// it, to hand it over or release it. A ticket's redeemer CASes it. So a hold never moves, but a
// holder can add a second behind a scan and drop the first ahead of it: that is what the version
// catches.
#pragma once

#include <cstdint>

#include "tensorlease/core/membership.hpp"
#include "tensorlease/core/region.hpp"
#include "tensorlease/core/transaction.hpp"
#include "tensorlease/storage.hpp"

namespace tensorlease::detail {

/// One hold: the storage's slot, and the word that says who has it.
struct Hold {
  std::uint32_t slot = 0;
  SharedWord* word = nullptr;

  // Release: pairs with the loads in `is_unheld`, so that a holder's reads and writes of the
  // storage come before its reuse.
  void hand_over(HoldWord next) const noexcept { word->store(next, std::memory_order_release); }
  void release() const noexcept { hand_over(HoldWord()); }
};

/// Releases a hold that the caller has had across a wait. If a signal handler forked there and this
/// is the child, the hold is the parent's, and stays.
inline void release_after_wait(const Context& context, Hold hold) noexcept {
  if (context.region.own_lock.load() == static_cast<std::int32_t>(context.self.id()))
    hold.release();
}

inline bool is_stale(const Region& region, HoldWord word) noexcept {
  if (word.kind() == HoldWord::Kind::member) return is_reaped(region, word);
  return word.serial() < region.objects[word.id()].floor.load();
}

inline bool is_live(const Region& region, HoldWord word) noexcept {
  return word && !is_stale(region, word);
}

inline std::uint64_t generation_of(std::uint64_t state) noexcept {
  return state & (Slot::one_version - 1);
}

inline std::uint64_t generation_of(const Region& region, std::uint32_t slot) noexcept {
  return generation_of(region.slots[slot].state.load());
}

/// The first of a storage's words, overflow included, for which `accept(word)` is true.
template <typename Accept>
SharedWord* find_word(const Region& region, std::uint32_t slot, Accept accept) {
  for (Slot* block = &region.slots[slot];;) {
    for (SharedWord& word : block->words) {
      if (accept(word)) return &word;
    }
    const std::uint32_t next = block->overflow.load();
    if (next == 0) return nullptr;
    block = &region.overflow[next];
  }
}

/// Calls `visit(word)` for each hold that is not stale.
template <typename Visit>
void for_each_hold(const Region& region, std::uint32_t slot, Visit visit) {
  find_word(region, slot, [&](const SharedWord& shared) {
    if (const HoldWord word = shared.load(); is_live(region, word)) visit(word);
    return false;
  });
}

/// Gives `holder` a hold on a storage that the caller holds.
Hold add_hold(const Context& context, std::uint32_t slot, HoldWord holder);
/// Gives the caller a hold on a storage that only the cold lock keeps from being collected.
/// Commits the transaction.
Hold add_hold(Transaction& transaction, std::uint32_t slot);

/// Gives the caller a hold on a storage that `source` holds, unless that is stale by the end. The
/// slot may then be anybody's, and has had a passing hold that harms nobody.
Hold copy_hold(const Context& context, std::uint32_t slot, HoldWord source);

/// Whether one pass finds no hold. It clears stale words. True is only a hint until the state read
/// before it has been CASed.
bool is_unheld(const Region& region, std::uint32_t slot) noexcept;

/// Whether that generation of a slot will never be held again.
bool has_ended(const Region& region, StorageId id) noexcept;

enum class Recycling : std::uint8_t { done, still_held, gone };

/// If that generation of the slot is unheld, starts the next one, held by the caller's word 0.
Recycling try_recycle(const Context& context, std::uint32_t index,
                      std::uint64_t generation) noexcept;

/// If the slot is unheld, starts a generation that nobody knows, and takes its overflow back.
bool try_retire(Transaction& transaction, std::uint32_t index) noexcept;

/// Releases every hold that `word` has. Nobody else may be using them.
void release_all(const Region& region, HoldWord word) noexcept;

}  // namespace tensorlease::detail
