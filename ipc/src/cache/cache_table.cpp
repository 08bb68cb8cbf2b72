// SPDX-License-Identifier: Apache-2.0
// Hashing keys, copying records, and the search that cache_table.hpp describes.
#include "cache/cache_table.hpp"

#include <algorithm>
#include <cstring>

#include "tensorlease/core/tsan_annotations.hpp"

namespace tensorlease::detail {

namespace {

// Every member must get the same hash, whatever its standard library, so `std::hash` will not do.
// The multiplication spreads each bit upwards, and the shift brings it down again.
std::uint64_t hash_of(std::string_view bytes) noexcept {
  const auto mix = [](std::uint64_t value) {
    constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    value = (value ^ (value >> 32)) * golden_ratio;
    value = (value ^ (value >> 29)) * golden_ratio;
    return value ^ (value >> 32);
  };
  std::uint64_t hash = mix(bytes.size());
  while (!bytes.empty()) {
    std::uint64_t word = 0;
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&word), sizeof word));
    hash = mix(hash ^ word);
  }
  return hash;
}

}  // namespace

HashedKey::HashedKey(std::string_view encoded) noexcept : bytes(encoded), hash(hash_of(encoded)) {}

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): the record's own cells are filled
CacheRecord::CacheRecord(std::string_view key, const OutgoingMessage& outgoing) noexcept
    : cells_(cells_for(key.size(), outgoing.size())) {
  const auto size = static_cast<KeySize>(key.size());
  std::memset(&bytes_[(cells_ - 1) * bytes_per_cell], 0, bytes_per_cell);
  std::memcpy(bytes_.data(), &size, sizeof size);
  std::memcpy(&bytes_[sizeof size], key.data(), size);
  std::memcpy(&bytes_[sizeof size + size], outgoing.bytes().data(), outgoing.size());
}

std::size_t CacheRecord::key_size() const noexcept {
  KeySize size = 0;
  std::memcpy(&size, bytes_.data(), sizeof size);
  return size;
}

bool CacheRecord::has_key(std::string_view key) const noexcept {
  return cells_ >= cells_for(key.size(), 0) && key_size() == key.size() &&
         std::string_view(&bytes_[sizeof(KeySize)], key.size()) == key;
}

MessageBytes CacheRecord::message() const noexcept {
  MessageBytes message{};
  const std::size_t start = sizeof(KeySize) + key_size();
  std::memcpy(message.data(), &bytes_[start],
              std::min(cells_ * bytes_per_cell - start, message.size()));
  return message;
}

CacheTable::CacheTable(const Region& domain_region, std::uint32_t id) noexcept
    : region(domain_region),
      object_id(id),
      body(body_of(region, id)),
      control(*reinterpret_cast<CacheControl*>(region.base() + body.control_offset)),
      entries(region, control.entries),
      cells(region, control.cells) {}

std::span<CacheLink> CacheTable::buckets(std::uint32_t level) const noexcept {
  if (level == 0) return control.buckets;
  annotate_heap_acquire();
  return {reinterpret_cast<CacheLink*>(region.base() + control.level_offsets[level]),
          std::size_t{CacheControl::first_buckets} << level};
}

void CacheTable::read_record(std::uint32_t first, CacheRecord& record) const noexcept {
  constexpr std::uint32_t max_cells = CacheRecord::max_size / CacheRecord::bytes_per_cell;
  char* to = record.bytes_.data();
  std::uint32_t count = 0;
  for (std::uint32_t index = first; index != 0 && count < max_cells; ++count) {
    const CacheCell& cell = cells[index];
    for (const std::atomic<std::uint32_t>& shared : cell.words) {
      // Acquire: pairs with `write_record`.
      const std::uint32_t word = shared.load(std::memory_order_acquire);
      std::memcpy(std::exchange(to, to + sizeof word), &word, sizeof word);
    }
    index = cell.next.load();
  }
  record.cells_ = count;
}

void CacheTable::write_record(std::uint32_t first, const CacheRecord& record) const noexcept {
  const char* from = record.bytes_.data();
  for (std::uint32_t index = first; index != 0; index = cells[index].next.load()) {
    for (std::atomic<std::uint32_t>& shared : cells[index].words) {
      std::uint32_t word = 0;
      std::memcpy(&word, std::exchange(from, from + sizeof word), sizeof word);
      // Release: pairs with `read_record`, so that a reader who sees a new word also sees the rise
      // of the version that freed the cell.
      shared.store(word, std::memory_order_release);
    }
  }
}

// A stale link always has the index of some entry or cell, so following it is harmless.
bool CacheTable::try_find(const HashedKey& key, std::optional<Found>& found) const noexcept {
  const std::atomic<std::uint64_t>& stripe = version_of(key.hash);
  const std::uint64_t version = stripe.load();
  const std::uint32_t level = body.level.load();
  const auto is_unchanged = [&] { return stripe.load() == version && body.level.load() == level; };

  found.reset();
  CacheRecord record;
  for (std::uint32_t index = bucket_of(key.hash, level).load(); index != 0;) {
    const CacheEntry& entry = entries[index];
    const bool may_match = entry.hash.load() == static_cast<std::uint32_t>(key.hash);
    if (may_match) read_record(entry.first_cell.load(), record);
    const std::uint32_t next = entry.next[level % 2].load();
    critical_window();
    if (!is_unchanged()) return false;
    if (may_match && record.has_key(key.bytes)) {
      found = Found{index, {}, record.message()};
      found->holder = HoldList::holder_of(region, found->message);
      break;
    }
    index = next;
  }
  return is_unchanged();
}

}  // namespace tensorlease::detail
