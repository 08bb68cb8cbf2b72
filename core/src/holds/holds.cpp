// SPDX-License-Identifier: Apache-2.0
// Adding, scanning and releasing holds. holds.hpp describes the protocol.
#include "tensorlease/core/holds.hpp"

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::uint32_t max_blocks_at_once = 64;

SharedWord* try_add_hold(const Region& region, std::uint32_t slot, HoldWord holder) noexcept {
  SharedWord* added = find_word(region, slot, [&](SharedWord& word) {
    HoldWord seen = word.load();
    return !is_live(region, seen) && word.compare_exchange_strong(seen, holder);
  });
  if (added != nullptr) {
    critical_window();
    region.slots[slot].state.fetch_add(Slot::one_version);
  }
  return added;
}

// Doubles a storage's overflow blocks. New blocks go in front, so the next search finds them soon.
void add_overflow(Transaction& transaction, std::uint32_t slot) {
  const Region& region = transaction.region;
  std::atomic<std::uint32_t>& link = region.slots[slot].overflow;
  std::uint32_t wanted = 0;
  for (std::uint32_t block = link.load(); block != 0 && wanted < max_blocks_at_once; ++wanted) {
    block = region.overflow[block].overflow.load();
  }

  std::uint32_t first = link.load();
  for (std::uint32_t count = 0; count < std::max(wanted, 1U); ++count) {
    const std::uint32_t block = take_record(transaction, region.overflow, &Slot::overflow);
    if (block == 0) break;
    transaction.set(region.overflow[block].overflow, std::exchange(first, block));
  }
  if (first == link.load()) {
    throw LimitError(cat("cannot add a hold: the domain has reached its limit of ",
                         std::uint64_t{region.overflow.limit} * Slot{}.words.size(),
                         " holds beyond six per storage"));
  }
  transaction.commit_and_publish(link, first);
}

// Returns whether a word that was not zero is zero now. This is out of line, so that a scan of zero
// words is a few loads.
[[gnu::noinline]] bool clear_if_stale(const Region& region, SharedWord& word,
                                      HoldWord seen) noexcept {
  if (!is_stale(region, seen)) return false;
  critical_window();
  // The CAS fails if a holder has taken this word since, or a redeemer has taken its ticket.
  return word.compare_exchange_strong(seen, HoldWord()) || !seen;
}

bool start_next_generation(Slot& slot, std::uint64_t state) noexcept {
  critical_window();
  return slot.state.compare_exchange_strong(state, generation_of(state + 1));
}

// Adds a hold, with more overflow blocks if necessary. Returns an empty hold if the slot is full
// and `in_use()` has become false.
template <typename InUse>
Hold add_hold_while(const Context& context, std::uint32_t slot, HoldWord holder, InUse in_use) {
  const Region& region = context.region;
  while (true) {
    const std::uint32_t searched = region.slots[slot].overflow.load();
    if (SharedWord* word = try_add_hold(region, slot, holder)) return {slot, word};
    region.reserve(region.overflow, max_blocks_at_once + 2);
    Transaction transaction(context);
    if (!in_use()) return {};
    if (region.slots[slot].overflow.load() == searched) add_overflow(transaction, slot);
  }
}

// Adds a hold for the caller, and keeps it only if `is_kept()` is still true afterwards.
template <typename IsKept>
Hold copy_hold_while(const Context& context, std::uint32_t slot, IsKept is_kept) {
  const Hold hold = add_hold_while(context, slot, context.self, is_kept);
  critical_window();
  if (hold.word == nullptr || is_kept()) return hold;
  hold.release();
  return {};
}

}  // namespace

Hold add_hold(const Context& context, std::uint32_t slot, HoldWord holder) {
  return add_hold_while(context, slot, holder, [] { return true; });
}

Hold copy_hold(const Context& context, std::uint32_t slot, HoldWord source) {
  return copy_hold_while(context, slot, [&] { return !is_stale(context.region, source); });
}

Hold copy_hold(const Context& context, Hold source, HoldWord holder) {
  return copy_hold_while(context, source.slot, [&] { return source.word->load() == holder; });
}

Hold add_hold(Transaction& transaction, std::uint32_t slot) {
  while (true) {
    if (SharedWord* word = try_add_hold(transaction.region, slot, transaction.self)) {
      transaction.commit();
      return {slot, word};
    }
    add_overflow(transaction, slot);
  }
}

bool is_unheld(const Region& region, std::uint32_t slot) noexcept {
  return find_word(region, slot, [&region](SharedWord& word) {
           const HoldWord seen = word.load();
           return seen && !clear_if_stale(region, word, seen);
         }) == nullptr;
}

bool has_ended(const Region& region, StorageId id) noexcept {
  const std::atomic<std::uint64_t>& state = region.slots[id.slot].state;
  const std::uint64_t before = state.load();
  return generation_of(before) != id.generation ||
         (is_unheld(region, id.slot) && state.load() == before);
}

RecycleResult try_recycle(const Context& context, std::uint32_t index,
                          std::uint64_t generation) noexcept {
  Slot& slot = context.region.slots[index];
  prefetch_to_write(&slot);
  const std::uint64_t state = slot.state.load();
  if (generation_of(state) != generation) return RecycleResult::gone;
  if (!is_unheld(context.region, index)) return RecycleResult::still_held;

  // The hold comes first, or a collector could free the new generation. By now the slot may belong
  // to another storage, which then has an extra hold for a moment; that is harmless.
  critical_window();
  HoldWord none;
  if (!slot.words[0].compare_exchange_strong(none, context.self)) return RecycleResult::still_held;
  if (start_next_generation(slot, state)) return RecycleResult::done;
  Hold{index, slot.words.data()}.release();
  return RecycleResult::still_held;
}

bool try_retire(Transaction& transaction, std::uint32_t index) noexcept {
  const Region& region = transaction.region;
  Slot& slot = region.slots[index];
  const std::uint64_t state = slot.state.load();
  if (!is_unheld(region, index) || !start_next_generation(slot, state)) return false;

  // A slow scan may follow these links into the list of unused blocks, or into another storage's
  // blocks. The scan clears only stale words there, and its CAS of the state fails.
  if (const std::uint32_t first = slot.overflow.load(); first != 0) {
    std::uint32_t last = first;
    while (const std::uint32_t next = region.overflow[last].overflow.load()) last = next;
    transaction.set(slot.overflow, 0);
    transaction.set(region.overflow[last].overflow, region.overflow.state->first_unused);
    transaction.set(region.overflow.state->first_unused, first);
  }
  return true;
}

void release_all(const Region& region, HoldWord word) noexcept {
  for_each_hold_word(region, [word](SharedWord& shared) {
    if (HoldWord seen = shared.load(); seen == word) shared.compare_exchange_strong(seen, {});
  });
}

}  // namespace tensorlease::detail
