// SPDX-License-Identifier: Apache-2.0
// `CacheWriter`, which changes a cache under the cold lock.
//
// The journal undoes what a dead writer had not committed. Holds are not in the journal, so an
// entry is *pending* while it is in no bucket and may have holds. Every writer, and the repair
// after a death, first frees a pending entry.
//
//   insert   fill an entry, make it pending, commit; hand the holds over; update the counts and the
//            ring, make the replaced entry pending, commit together with the one link; free that
//   erase    update the counts and the ring, make the entry pending, commit together with the one
//            link; free the entry
//   free     raise the stripe's version; release each hold that still has the entry's word, the
//            spill's last; give the cells and the entry back, commit
//   grow     link every entry into a table twice as large, through the link that readers are not
//            using; commit together with the level
#pragma once

#include <cstdint>

#include "cache/cache_table.hpp"

namespace tensorlease::detail {

/// The changes to a cache. Each is committed when it returns. An object lives within one
/// transaction.
class CacheWriter : boost::noncopyable {
 public:
  /// The result of `try_put`. After any but the first two, the caller must release the lock, do
  /// what the name says, and try again.
  enum class Outcome : std::uint8_t {
    kept,
    rejected,
    let_others_in,
    add_entries,
    add_cells,
    add_level
  };

  /// Frees the pending entry, if a dead writer has left one.
  CacheWriter(const CacheTable& table, Transaction& transaction) noexcept;

  [[nodiscard]] bool contains(const HashedKey& key) const noexcept { return find(key).entry != 0; }
  /// Puts a value so that the cache takes at most `limit` bytes. If the value is rejected, the key
  /// loses the value that it was to replace.
  Outcome try_put(const HashedKey& key, OutgoingMessage& outgoing, std::uint64_t limit);
  /// Removes a key's value, and returns whether it had one. If `holder` is not empty, only the
  /// value whose holds have that word is removed.
  bool remove(const HashedKey& key, HoldWord holder = {}) noexcept;
  /// Empties a few buckets from `first` on. Returns the next bucket, or 0 after the last. Growth
  /// moves no entry to a lower bucket, so the table may grow between two calls.
  std::uint32_t clear_some(std::uint32_t first) noexcept;
  /// Makes `storage`, which is all zero bytes, the table of `level`, unless that level exists.
  void add_level(std::uint32_t level, const Storage& storage) noexcept;

 private:
  /// An entry, or none, and the link that leads or would lead to it.
  struct Place {
    CacheLink* link;
    std::uint32_t entry;
  };
  /// What an entry adds to the cache's counts.
  struct Cost {
    std::uint64_t entries = 0;
    std::uint64_t bytes = 0;
    /// This is `bytes`, plus the storages that other entries hold too.
    std::uint64_t bytes_alone = 0;
    Usage host = {};
    Usage device = {};
  };
  struct Stored {
    HoldWord holder;
    Cost cost;
  };

  [[nodiscard]] CacheLink& next_of(std::uint32_t entry) const noexcept {
    return table_.entries[entry].next[body_.level.load() % 2];
  }
  [[nodiscard]] Place find(const HashedKey& key) const noexcept;
  [[nodiscard]] Place place_of(std::uint32_t entry) const noexcept;
  [[nodiscard]] Stored describe(std::uint32_t entry) const noexcept;
  [[nodiscard]] Cost cost_of(const HoldList& holds, std::uint32_t cells,
                             HoldWord leaving) const noexcept;
  [[nodiscard]] std::uint32_t choose_victim(std::uint32_t spared) const noexcept;

  void insert(const HashedKey& key, OutgoingMessage& outgoing, const Cost& cost, Place place,
              const Stored& replaced);
  void erase(Place place) noexcept;
  void enter(std::uint32_t entry) noexcept;
  void retire(std::uint32_t entry, HoldWord holder) noexcept;
  void change_counts(const Cost& added, const Cost& removed) noexcept;
  void free_pending() noexcept;

  const CacheTable& table_;
  CacheBody& body_;
  Transaction& transaction_;
};

}  // namespace tensorlease::detail
