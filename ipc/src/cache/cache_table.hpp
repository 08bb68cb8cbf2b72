// SPDX-License-Identifier: Apache-2.0
// A cache's hash table, and how a reader searches it without a lock.
//
// Writers take the cold lock (see cache_writer.hpp). Each change shows in one store: to a link, or
// to the level. An entry that has left its bucket stays intact until its stripe's version rises.
//
//   find   read the stripe's version, then the level; walk the bucket; copy the record; read who
//          has its holds; check that the version and the level are unchanged, or start again
//   read   add a hold on each storage, and check that the entry's own hold is still in place
//
// Each entry's holds have a serial number of their own, so the second check fails only if this very
// entry has gone. A reader takes no lock, unless its hold needs a new overflow block.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "cache/cache_layout.hpp"
#include "cache/segmented_table.hpp"
#include "message/encoded_message.hpp"
#include "tensorlease/cache.hpp"

namespace tensorlease::detail {

/// The bytes of a `CacheKey`, which must outlive this object, with their hash.
struct HashedKey {
  explicit HashedKey(std::string_view encoded) noexcept;

  std::string_view bytes;
  std::uint64_t hash;
};

/// A private copy of an entry's record.
class CacheRecord {
 public:
  static constexpr std::size_t bytes_per_cell = sizeof(CacheCell::words);

  static constexpr std::uint32_t cells_for(std::size_t key_size,
                                           std::size_t message_size) noexcept {
    const std::size_t size = sizeof(KeySize) + key_size + message_size;
    return static_cast<std::uint32_t>((size + bytes_per_cell - 1) / bytes_per_cell);
  }

  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init, modernize-use-equals-default)
  CacheRecord() noexcept {}  // Clearing the bytes would cost more than a lookup.
  CacheRecord(std::string_view key, const OutgoingMessage& outgoing) noexcept;

  [[nodiscard]] std::uint32_t cells() const noexcept { return cells_; }
  [[nodiscard]] bool has_key(std::string_view key) const noexcept;
  /// Returns the encoded message. The copy must have been made while the entry was intact.
  [[nodiscard]] MessageBytes message() const noexcept;

 private:
  friend class CacheTable;
  using KeySize = std::uint16_t;
  // A key's bytes begin with its type.
  static constexpr std::size_t max_size =
      sizeof(KeySize) + 1 + CacheKey::max_size + sizeof(MessageBytes) + bytes_per_cell;

  [[nodiscard]] std::size_t key_size() const noexcept;

  std::uint32_t cells_ = 0;
  std::array<char, max_size> bytes_;
};

/// A view of one cache. The caller must have the cache's named object open, or hold the cold lock.
class CacheTable {
 public:
  /// An entry that was in the table at some moment during a search.
  struct Found {
    std::uint32_t entry;
    HoldWord holder;  ///< The word of the entry's holds. It is empty if the value has no storage.
    MessageBytes message;
  };

  CacheTable(const Region& region, std::uint32_t object_id) noexcept;
  static CacheBody& body_of(const Region& region, std::uint32_t object_id) noexcept {
    return *reinterpret_cast<CacheBody*>(region.objects[object_id].body.data());
  }

  /// Searches once. Returns false if a writer got in the way, and otherwise sets `found`.
  [[nodiscard]] bool try_find(const HashedKey& key, std::optional<Found>& found) const noexcept;

  /// Copies the cells from `first` on. Without the lock, the copy may be a mixture of records.
  void read_record(std::uint32_t first, CacheRecord& record) const noexcept;
  void write_record(std::uint32_t first, const CacheRecord& record) const noexcept;

  [[nodiscard]] std::span<CacheLink> buckets(std::uint32_t level) const noexcept;
  [[nodiscard]] CacheLink& bucket_of(std::uint64_t hash, std::uint32_t level) const noexcept {
    const std::span<CacheLink> all = buckets(level);
    return all[hash & (all.size() - 1)];
  }
  [[nodiscard]] std::atomic<std::uint64_t>& version_of(std::uint64_t hash) const noexcept {
    return control.versions[hash % control.versions.size()];
  }

  const Region& region;
  const std::uint32_t object_id;
  CacheBody& body;
  CacheControl& control;
  const SegmentedTable<CacheEntry, &CacheEntry::newer> entries;
  const SegmentedTable<CacheCell, &CacheCell::next> cells;
};

static_assert(std::size_t{CacheControl::first_buckets} << (CacheControl::max_levels - 1) ==
              Cache::max_entries);

/// Returns the time as a value of `CacheEntry::last_use`, without the flag `used_again`.
inline std::uint64_t time_of_use() noexcept {
  return static_cast<std::uint64_t>(Clock::now().time_since_epoch().count()) * 2;
}

}  // namespace tensorlease::detail
