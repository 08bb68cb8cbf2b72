// SPDX-License-Identifier: Apache-2.0
// Remembering dropped storages, and finding one to recycle.
#include "tensorlease/core/limbo.hpp"

#include "memory/heap.hpp"
#include "tensorlease/core/cleanup.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::size_t max_per_class = 1 << 16;
constexpr std::size_t oldest_to_try = 4;
constexpr std::size_t others_to_try = 2;

}  // namespace

void Limbo::remember(const Entry& entry) noexcept {
  // If memory is short, a collector will find the storage.
  ignore_errors([&] {
    std::unique_ptr<Class>& group = classes_[size_class(entry.footprint)];
    if (!group) group = std::make_unique<Class>();
    if (group->entries.size() == max_per_class) group->entries.pop_front();
    group->entries.push_back(entry);
  });
}

std::optional<Limbo::Entry> Limbo::recycle(const Context& context,
                                           std::uint64_t footprint) noexcept {
  Class* group = classes_[size_class(footprint)].get();
  if (group == nullptr) return std::nullopt;
  std::deque<Entry>& entries = group->entries;

  // Storages mostly come free in the order in which they were dropped, so the oldest are tried
  // first. A few of the rest are tried in rotation, to get past old storages that someone keeps.
  for (std::size_t tried = 0; tried < std::min(oldest_to_try + others_to_try, entries.size());) {
    const std::size_t index =
        tried < oldest_to_try ? tried
                              : oldest_to_try + group->cursor++ % (entries.size() - oldest_to_try);
    Entry& place = index == 0 ? entries.front() : entries[index];
    const Entry entry = place;
    const bool fits = entry.footprint >= footprint;
    const RecycleResult outcome = fits ? try_recycle(context, entry.slot, entry.generation)
                                  : generation_of(context.region, entry.slot) == entry.generation
                                      ? RecycleResult::still_held
                                      : RecycleResult::gone;
    if (outcome == RecycleResult::still_held) {
      ++tried;
      continue;
    }
    // The oldest entry takes this entry's place, so a storage that is kept for long moves back in
    // the list.
    place = entries.front();
    entries.pop_front();
    if (outcome == RecycleResult::done) return entry;
  }
  return std::nullopt;
}

}  // namespace tensorlease::detail
