// SPDX-License-Identifier: Apache-2.0
// The steps that cache_writer.hpp describes, the cost of an entry, and the choice of what to evict.
#include "cache/cache_writer.hpp"

namespace tensorlease::detail {

namespace {

// The cold lock is released after this many removals, which take up to a few milliseconds.
constexpr std::uint32_t removals_per_turn = 1024;
// One eviction moves the hand past at most this many entries, and then compares this many.
constexpr std::uint64_t longest_sweep = 4096;
constexpr std::uint64_t candidates = 16;

// With the tables of the lower levels, an entry has up to four buckets.
constexpr std::uint64_t bytes_per_entry = sizeof(CacheEntry) + 4 * sizeof(CacheLink);
constexpr std::uint64_t bytes_per_storage = sizeof(Slot) + sizeof(StorageRecord) + sizeof(Extent);

}  // namespace

CacheWriter::CacheWriter(const CacheTable& table, Transaction& transaction) noexcept
    : table_(table), body_(table.body), transaction_(transaction) {
  free_pending();
}

CacheWriter::Place CacheWriter::find(const HashedKey& key) const noexcept {
  CacheRecord record;
  for (CacheLink* link = &table_.bucket_of(key.hash, body_.level.load());;) {
    const std::uint32_t index = link->load();
    if (index == 0) return {link, 0};
    const CacheEntry& entry = table_.entries[index];
    if (entry.hash.load() == static_cast<std::uint32_t>(key.hash)) {
      table_.read_record(entry.first_cell.load(), record);
      if (record.has_key(key.bytes)) return {link, index};
    }
    link = &next_of(index);
  }
}

CacheWriter::Place CacheWriter::place_of(std::uint32_t entry) const noexcept {
  CacheLink* link = &table_.bucket_of(table_.entries[entry].hash.load(), body_.level.load());
  while (link->load() != entry) link = &next_of(link->load());
  return {link, entry};
}

CacheWriter::Stored CacheWriter::describe(std::uint32_t entry) const noexcept {
  CacheRecord record;
  table_.read_record(table_.entries[entry].first_cell.load(), record);
  const MessageBytes message = record.message();
  const HoldWord holder = HoldList::holder_of(table_.region, message);
  return {holder, cost_of(HoldList(table_.region, message, holder), record.cells(), holder)};
}

// A storage counts once, however many entries hold it. The entry whose word is `leaving` is taken
// to have gone already.
CacheWriter::Cost CacheWriter::cost_of(const HoldList& holds, std::uint32_t cells,
                                       HoldWord leaving) const noexcept {
  const Region& region = table_.region;
  const auto is_of_another_entry = [&](const SharedWord& shared) {
    const HoldWord word = shared.load();
    return word.kind() == HoldWord::Kind::message && word.id() == table_.object_id &&
           word != leaving && !is_stale(region, word);
  };
  Cost cost{.entries = 1};
  cost.bytes = cost.bytes_alone = bytes_per_entry + cells * sizeof(CacheCell);
  for (std::uint32_t index = 0; index < holds.size(); ++index) {
    const std::uint32_t slot = holds[index].slot;
    const StorageRecord& record = region.storages[slot];
    const bool on_device = record.kind == StorageKind::device;
    const std::uint64_t bytes = bytes_per_storage + region.extents[record.extent].size +
                                (on_device ? record.size.get() : 0);
    cost.bytes_alone += bytes;
    if (find_word(region, slot, is_of_another_entry) != nullptr) continue;
    cost.bytes += bytes;
    Usage& usage = on_device ? cost.device : cost.host;
    ++usage.storages;
    usage.bytes += record.size;
  }
  return cost;
}

CacheWriter::Outcome CacheWriter::try_put(const HashedKey& key, OutgoingMessage& outgoing,
                                          std::uint64_t limit) {
  const HoldList holds(table_.region, outgoing.bytes(), transaction_.self);
  const std::uint32_t cells = CacheRecord::cells_for(key.bytes.size(), outgoing.size());
  // An evicted entry may have shared a storage with the new value or with the replaced one. So the
  // costs are worked out again after the evictions.
  for (std::uint32_t evicted = 0; evicted < removals_per_turn;) {
    const Place place = find(key);
    const bool is_new = place.entry == 0;
    const Stored replaced = is_new ? Stored{} : describe(place.entry);
    const Cost cost = cost_of(holds, cells, replaced.holder);
    const auto fits = [&] {
      return body_.bytes + cost.bytes <= limit + replaced.cost.bytes &&
             (!is_new || body_.entries < Cache::max_entries);
    };

    if (fits()) {
      if (table_.entries.unused() == 0) return Outcome::add_entries;
      if (table_.cells.unused() < cells) return Outcome::add_cells;
      if (is_new && body_.entries >= table_.buckets(body_.level.load()).size()) {
        return Outcome::add_level;
      }
      insert(key, outgoing, cost, place, replaced);
      return Outcome::kept;
    }
    if (body_.policy == CachePolicy::keep || cost.bytes_alone > limit) {
      if (!is_new) erase(place);
      return Outcome::rejected;
    }
    // The value fits by itself, so there is an entry to evict beside the one that it replaces.
    do {
      transaction_.set(body_.evictions, body_.evictions + 1);
      erase(place_of(choose_victim(place.entry)));
    } while (++evicted < removals_per_turn && body_.entries > replaced.cost.entries && !fits());
  }
  return Outcome::let_others_in;
}

// The hand passes the entries that have had a hit since it last came by. Of the next few, the one
// with the oldest use goes, which is exact for a cache of no more entries than those few.
std::uint32_t CacheWriter::choose_victim(std::uint32_t spared) const noexcept {
  std::uint32_t hand = body_.hand;
  for (std::uint64_t left = std::min(body_.entries.get(), longest_sweep); left > 0; --left) {
    CacheEntry& entry = table_.entries[hand];
    const std::uint64_t last_use = entry.last_use;
    if ((last_use & CacheEntry::used_again) == 0) break;
    entry.last_use.overwrite(last_use - CacheEntry::used_again);
    hand = entry.newer.load();
  }
  transaction_.set(body_.hand, hand);

  if (hand == spared) hand = table_.entries[hand].newer.load();
  std::uint32_t oldest = hand;
  for (std::uint64_t left = std::min(body_.entries.get(), candidates); left > 1; --left) {
    hand = table_.entries[hand].newer.load();
    if (hand != spared && table_.entries[hand].last_use < table_.entries[oldest].last_use) {
      oldest = hand;
    }
  }
  return oldest;
}

bool CacheWriter::remove(const HashedKey& key, HoldWord holder) noexcept {
  const Place place = find(key);
  if (place.entry == 0 || (holder && describe(place.entry).holder != holder)) return false;
  erase(place);
  return true;
}

std::uint32_t CacheWriter::clear_some(std::uint32_t first) noexcept {
  const std::span<CacheLink> buckets = table_.buckets(body_.level.load());
  std::uint32_t removed = 0;
  for (std::uint32_t index = first; index < buckets.size() && body_.entries != 0; ++index) {
    if (removed >= removals_per_turn) return index;
    for (CacheLink& bucket = buckets[index]; bucket.load() != 0; ++removed) {
      erase({&bucket, bucket.load()});
    }
  }
  return 0;
}

void CacheWriter::insert(const HashedKey& key, OutgoingMessage& outgoing, const Cost& cost,
                         Place place, const Stored& replaced) {
  // If the named object ends, its floor rises past this serial, which releases the value.
  std::atomic<std::uint64_t>& next_serial = table_.region.objects[table_.object_id].next_serial;
  if (next_serial.load() >= last_serial) {
    throw LimitError(cat("it has reached the limit of ", last_serial, " puts"));
  }
  const HoldWord holder(HoldWord::Kind::message, table_.object_id, next_serial.fetch_add(1));

  const CacheRecord record(key.bytes, outgoing);
  const std::uint32_t index = table_.entries.take(transaction_, 1);
  CacheEntry& entry = table_.entries[index];
  entry.first_cell.store(table_.cells.take(transaction_, record.cells()));
  table_.write_record(entry.first_cell.load(), record);
  entry.hash.store(static_cast<std::uint32_t>(key.hash));
  entry.last_use.overwrite(time_of_use());
  next_of(index).store(place.entry == 0 ? 0 : next_of(place.entry).load());
  transaction_.set(body_.pending, index);
  transaction_.set(body_.pending_holder, holder);
  transaction_.commit();

  outgoing.hand_over(holder);

  transaction_.set(body_.pending, 0);
  enter(index);
  if (place.entry != 0) retire(place.entry, replaced.holder);
  change_counts(cost, replaced.cost);
  transaction_.commit_and_publish(*place.link, index);
  free_pending();
}

void CacheWriter::erase(Place place) noexcept {
  const Stored stored = describe(place.entry);
  retire(place.entry, stored.holder);
  change_counts({}, stored.cost);
  transaction_.commit_and_publish(*place.link, next_of(place.entry).load());
  free_pending();
}

// Puts an entry in the ring, where the hand comes to it last.
void CacheWriter::enter(std::uint32_t entry) noexcept {
  const bool is_first = body_.entries == 0;
  if (is_first) transaction_.set(body_.hand, entry);
  const std::uint32_t newer = body_.hand;
  const std::uint32_t older = is_first ? entry : table_.entries[newer].older.load();
  transaction_.set(table_.entries[entry].older, older);
  transaction_.set(table_.entries[entry].newer, newer);
  transaction_.set(table_.entries[older].newer, entry);
  transaction_.set(table_.entries[newer].older, entry);
}

// Takes an entry out of the ring, and makes it pending.
void CacheWriter::retire(std::uint32_t entry, HoldWord holder) noexcept {
  const std::uint32_t older = table_.entries[entry].older.load();
  const std::uint32_t newer = table_.entries[entry].newer.load();
  transaction_.set(table_.entries[older].newer, newer);
  transaction_.set(table_.entries[newer].older, older);
  if (body_.hand == entry) transaction_.set(body_.hand, newer);
  transaction_.set(body_.pending, entry);
  transaction_.set(body_.pending_holder, holder);
}

// Each count changes once, so that a reader without the lock sees no dip while a value is replaced.
void CacheWriter::change_counts(const Cost& added, const Cost& removed) noexcept {
  const auto change = [this](Guarded<std::uint64_t>& count, std::uint64_t up, std::uint64_t down) {
    if (up != down) transaction_.set(count, count + up - down);
  };
  change(body_.entries, added.entries, removed.entries);
  change(body_.bytes, added.bytes, removed.bytes);
  change(body_.host_storages, added.host.storages, removed.host.storages);
  change(body_.host_bytes, added.host.bytes, removed.host.bytes);
  change(body_.device_storages, added.device.storages, removed.device.storages);
  change(body_.device_bytes, added.device.bytes, removed.device.bytes);
}

// Doing this twice gives the same result, so a member may die in the middle of it.
void CacheWriter::free_pending() noexcept {
  const std::uint32_t index = body_.pending;
  if (index == 0) return;
  const CacheEntry& entry = table_.entries[index];
  critical_window();
  table_.version_of(entry.hash.load()).fetch_add(1);

  CacheRecord record;
  table_.read_record(entry.first_cell.load(), record);
  const MessageBytes message = record.message();
  const HoldList holds(table_.region, message, body_.pending_holder);
  for (std::uint32_t at = 0; at < holds.size(); ++at) {
    const Hold hold = holds[at];
    HoldWord holder = body_.pending_holder;
    critical_window();
    // The storage is freed at once. A collector takes long to find one storage among millions, and
    // the heap would grow meanwhile.
    if (hold.word->compare_exchange_strong(holder, HoldWord()))
      collect_slot(transaction_, hold.slot);
  }

  table_.cells.give_back(transaction_, entry.first_cell.load(), record.cells());
  table_.entries.give_back(transaction_, index, 1);
  transaction_.set(body_.pending, 0);
  transaction_.commit();
}

void CacheWriter::add_level(std::uint32_t level, const Storage& storage) noexcept {
  if (body_.level.load() + 1 != level) return;
  table_.control.level_offsets[level].overwrite(
      table_.region.offset_of(StorageAccess::local(storage)->data));
  std::uint32_t index = body_.hand;
  for (std::uint64_t left = body_.entries; left > 0; --left) {
    CacheEntry& entry = table_.entries[index];
    CacheLink& bucket = table_.bucket_of(entry.hash.load(), level);
    // Release: pairs with `try_find`. A reader who is still two levels back, and sees this link,
    // also sees that the level has changed. The bucket is not visible before the commit.
    entry.next[level % 2].store(bucket.load(std::memory_order_relaxed), std::memory_order_release);
    bucket.store(index, std::memory_order_relaxed);
    index = entry.newer.load();
  }
  attach_to_object(transaction_, storage, table_.object_id);
  transaction_.commit_and_publish(body_.level, level);
}

}  // namespace tensorlease::detail
