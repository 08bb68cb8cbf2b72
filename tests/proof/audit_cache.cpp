// SPDX-License-Identifier: Apache-2.0
// This file has the checks of a cache's tables, counts and holds.
#include <algorithm>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "cache/cache_table.hpp"
#include "proof/audit.hpp"
#include "proof/record_checker.hpp"
#include "tensorlease/core/holds.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"

namespace tensorlease::test {

using namespace detail;

namespace {

class CacheAudit {
 public:
  CacheAudit(const Region& region, std::uint32_t id)
      : table_(region, id),
        entries_("entry", table_.entries.end()),
        cells_("cell", table_.cells.end()) {}

  /// Returns the hold words of the entries.
  std::set<std::uint64_t> run() {
    require(table_.body.pending == 0, "entry ", table_.body.pending.get(), " is still pending");
    check_buckets();
    check_ring();
    check_unused(entries_, table_.control.entries, table_.entries, &CacheEntry::newer);
    check_unused(cells_, table_.control.cells, table_.cells, &CacheCell::next);
    check_storages();
    return holders_;
  }

 private:
  void check_buckets() {
    const std::uint32_t level = table_.body.level.load();
    const std::span<CacheLink> buckets = table_.buckets(level);
    for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
      for (std::uint32_t index = buckets[bucket].load(); index != 0;) {
        entries_.found(index);
        const CacheEntry& entry = table_.entries[index];
        require(entry.hash.load() % buckets.size() == bucket, "entry ", index, " is misplaced");
        check_record(entry);
        outside_ring_.insert(index);
        index = entry.next.at(level % 2).load();
      }
    }
    require(table_.body.entries == keys_.size(), "the cache counts ", table_.body.entries.get(),
            " entries, but has ", keys_.size());
  }

  void check_record(const CacheEntry& entry) {
    std::string record;
    cells_.follow(entry.first_cell.load(), table_.cells, &CacheCell::next, [&](std::uint32_t cell) {
      const auto& words = table_.cells[cell].words;
      record.append(reinterpret_cast<const char*>(&words), sizeof words);
      bytes_ += sizeof(CacheCell);
    });
    bytes_ += sizeof(CacheEntry) + 4 * sizeof(CacheLink);
    std::uint16_t key_size = 0;
    record.copy(reinterpret_cast<char*>(&key_size), sizeof key_size);
    const std::string key = record.substr(sizeof key_size, key_size);
    require(static_cast<std::uint32_t>(HashedKey(key).hash) == entry.hash.load(), "key ",
            quote(key), " has the wrong hash");
    require(keys_.insert(key).second, "key ", quote(key), " has two entries");

    MessageBytes message{};
    record.copy(reinterpret_cast<char*>(&message), sizeof message, sizeof key_size + key_size);
    const HoldWord holder = HoldList::holder_of(table_.region, message);
    const HoldList holds(table_.region, message, holder);
    if (holds.size() == 0) return;
    require(is_of_cache(holder) && holders_.insert(holder.bits()).second, "key ", quote(key),
            " has no hold word of its own");
    for (std::uint32_t at = 0; at < holds.size(); ++at) {
      require(holds[at].word->load() == holder, "key ", quote(key), " has lost hold ", at);
      ++holds_on_slot_[holds[at].slot];
    }
  }

  void check_ring() {
    if (outside_ring_.empty()) return;
    std::uint32_t index = table_.body.hand;
    while (!outside_ring_.empty()) {
      require(outside_ring_.erase(index) == 1, "the ring has entry ", index,
              " twice, or though no bucket has it");
      const std::uint32_t newer = table_.entries[index].newer.load();
      require(table_.entries[newer].older.load() == index, "the ring breaks after entry ", index);
      index = newer;
    }
    require(index == table_.body.hand, "the ring does not close");
  }

  template <typename Records, typename Record>
  static void check_unused(RecordChecker& checker, const SegmentedTableState& state,
                           const Records& records, CacheLink Record::*link) {
    const std::uint32_t listed = checker.finish(state.first_unused, records, link);
    require(listed == state.unused, "a list has ", listed, " unused records, but counts ",
            state.unused.get());
  }

  void check_storages() {
    const Region& region = table_.region;
    const CacheBody& body = table_.body;
    Usage held;
    std::uint32_t attached = 0;
    for (std::uint32_t slot = 1; slot < region.slots.used(); ++slot) {
      const StorageRecord& record = region.storages[slot];
      const HoldWord owner = record.owner;
      if (record.kind == StorageKind::attached && owner.id() == table_.object_id &&
          is_live(region, owner)) {
        ++attached;
      }
      int holds = 0;
      for_each_hold(region, slot, [&](HoldWord word) { holds += is_of_cache(word) ? 1 : 0; });
      require(holds == holds_on_slot_[slot], "the cache has ", holds, " holds on slot ", slot,
              ", but its entries list ", holds_on_slot_[slot]);
      if (holds == 0) continue;
      ++held.storages;
      held.bytes += record.size;
      bytes_ += region.extents[record.extent].size + sizeof(Slot) + sizeof record + sizeof(Extent);
    }
    require(attached ==
                table_.control.entries.segments + table_.control.cells.segments + body.level.load(),
            "the cache's ", attached, " attached storages are not its segments and levels");
    require(held.storages == body.host_storages && held.bytes == body.host_bytes,
            "the cache miscounts its storages");
    require(bytes_ == body.bytes && bytes_ <= body.capacity, "the cache takes ", bytes_,
            " bytes, counts ", body.bytes.get(), " and may take ", body.capacity.get());
  }

  [[nodiscard]] bool is_of_cache(HoldWord word) const {
    return word.kind() == HoldWord::Kind::message && word.id() == table_.object_id;
  }

  CacheTable table_;
  RecordChecker entries_;
  RecordChecker cells_;
  std::set<std::uint32_t> outside_ring_;
  std::set<std::string> keys_;
  std::set<std::uint64_t> holders_;
  std::map<std::uint32_t, int> holds_on_slot_;
  std::uint64_t bytes_ = 0;
};

}  // namespace

bool has_claim(const Region& region) {
  for (std::uint32_t id = 1; id < region.objects.used(); ++id) {
    if (region.objects[id].kind != cache_kind.id) continue;
    const auto is_taken = [&](const CacheClaim& claim) {
      return is_live(region, claim.owner.load());
    };
    if (std::ranges::any_of(CacheTable(region, id).control.claims, is_taken)) return true;
  }
  return false;
}

std::set<std::uint64_t> audit_caches(const Region& region) {
  std::set<std::uint64_t> holders;
  for (std::uint32_t id = 1; id < region.objects.used(); ++id) {
    if (region.objects[id].kind == cache_kind.id) holders.merge(CacheAudit(region, id).run());
  }
  return holders;
}

}  // namespace tensorlease::test
