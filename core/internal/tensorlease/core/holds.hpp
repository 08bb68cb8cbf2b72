// SPDX-License-Identifier: Apache-2.0
// The protocol of holds. Only adding an overflow block takes the cold lock.
//
// A hold word changes in three ways. Anyone may CAS a zero or stale word. The word's live owner may
// overwrite it, to hand the hold over or release it. A ticket's redeemer CASes the ticket's word.
// So a hold never moves. But a holder can add a second hold behind a scan and drop the first hold
// ahead of the scan. The slot's version lets the scan detect that.
#pragma once

#include <cstdint>

#include "tensorlease/core/membership.hpp"
#include "tensorlease/core/region.hpp"
#include "tensorlease/core/transaction.hpp"
#include "tensorlease/core/tsan_annotations.hpp"
#include "tensorlease/storage.hpp"

namespace tensorlease::detail {

/// One hold: the storage's slot, and the word that identifies the holder.
struct Hold {
  std::uint32_t slot = 0;
  SharedWord* word = nullptr;

  // Release: pairs with the loads in `is_unheld`, so that a holder's reads and writes of the
  // storage come before its reuse.
  void hand_over(HoldWord next) const noexcept {
    annotate_heap_release();
    word->store(next, std::memory_order_release);
  }
  void release() const noexcept { hand_over(HoldWord()); }
};

/// Releases a hold that the caller has kept across a wait. If a signal handler forked during the
/// wait and this process is the child, the hold belongs to the parent and is not released.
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

/// Returns the first of a storage's words, overflow included, for which `accept(word)` is true, or
/// null.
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

/// Calls `visit(word)` for every word of every slot and overflow block in the domain.
template <typename Visit>
void for_each_hold_word(const Region& region, Visit visit) {
  for (const Table<Slot>* table : {&region.slots, &region.overflow}) {
    for (std::uint32_t index = 1; index < table->used(); ++index) {
      for (SharedWord& word : (*table)[index].words) visit(word);
    }
  }
}

/// Gives `holder` a hold on a storage that the caller holds.
Hold add_hold(const Context& context, std::uint32_t slot, HoldWord holder);
/// Gives the caller a hold on a storage that only the cold lock keeps from being collected, and
/// commits the transaction.
Hold add_hold(Transaction& transaction, std::uint32_t slot);

/// Gives the caller a hold on a storage that `source` holds. Returns an empty hold if `source` is
/// stale by the end. In that case the slot may belong to another storage, which has had an extra
/// hold for a moment; that is harmless.
Hold copy_hold(const Context& context, std::uint32_t slot, HoldWord source);
/// Does the same for a hold that ends when its word is overwritten. No later hold may have the word
/// `holder`.
Hold copy_hold(const Context& context, Hold source, HoldWord holder);

/// Returns whether one pass over the words finds no hold, and clears stale words on the way. A true
/// result is only a hint until the caller has CASed the slot's state from the value that it read
/// before the pass.
bool is_unheld(const Region& region, std::uint32_t slot) noexcept;

/// Returns whether the storage with this id will never be held again.
bool has_ended(const Region& region, StorageId id) noexcept;

enum class RecycleResult : std::uint8_t { done, still_held, gone };

/// If this generation of the slot is unheld, starts the next generation, which the caller then
/// holds through word 0.
RecycleResult try_recycle(const Context& context, std::uint32_t index,
                          std::uint64_t generation) noexcept;

/// If the slot is unheld, starts a generation that nobody refers to, frees the slot's overflow
/// blocks and returns true.
bool try_retire(Transaction& transaction, std::uint32_t index) noexcept;

/// If nothing holds the storage, frees it, commits the transaction and returns true.
bool collect_slot(Transaction& transaction, std::uint32_t slot) noexcept;

/// Releases every hold whose word equals `word`. Nobody else may be using those holds.
void release_all(const Region& region, HoldWord word) noexcept;

}  // namespace tensorlease::detail
