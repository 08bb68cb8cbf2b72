// SPDX-License-Identifier: Apache-2.0
// Makes and drops guarded handles, and finds the channels that an address came from.
#include "guard/guarded_holds.hpp"

#include <algorithm>
#include <set>

#include "tensorlease/core/guard.hpp"
#include "tensorlease/core/member.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// A range of addresses, which is empty while its record is unused.
struct Range {
  void set(const std::byte* start, std::uint64_t bytes) noexcept {
    begin = reinterpret_cast<std::uintptr_t>(start);
    size = bytes;
  }
  [[nodiscard]] bool contains(std::uintptr_t address) const noexcept {
    return address - begin < size;
  }

  std::atomic<std::uintptr_t> begin{0};
  std::atomic<std::uint64_t> size{0};
};

struct GuardedMapping {
  Range range;
  GuardedMapping* next = nullptr;
};

// The state of the copies of one guarded handle. It has no hold word: `source` keeps the storage.
struct GuardedHold : LocalHold {
  Storage source;
  Range range;
  std::atomic<const char*> origin{nullptr};
  GuardedHold* next = nullptr;
};

// These lists change under the fork gate. The handler of SIGSEGV takes no lock, so their records
// are reused but never freed or unlinked, and neither are the origins.
constinit std::atomic<GuardedMapping*> first_mapping{nullptr};
constinit std::atomic<GuardedHold*> first_hold{nullptr};
constinit LocalHold* first_unused_hold = nullptr;

template <typename Record>
Record* add_record(std::atomic<Record*>& first) {
  auto* record = new Record;
  record->next = first;
  first = record;
  return record;
}

const char* intern(const std::string& origin) {
  static auto* const origins = new std::set<std::string>;
  return origins->insert(origin).first->c_str();
}

}  // namespace

bool is_guard_requested() {
  const std::string value = environment("TENSORLEASE_GUARD").value_or("0");
  if (value != "0" && value != "1") {
    throw InvalidArgument(cat("TENSORLEASE_GUARD is ", quote(value), ", but must be 0 or 1"));
  }
  return value == "1";
}

bool has_used_guard() noexcept { return first_mapping != nullptr; }

void add_guarded_mapping(const std::byte* start, std::uint64_t size) {
  const ForkGate gate;
  GuardedMapping* mapping = first_mapping;
  while (mapping != nullptr && mapping->range.size != 0) mapping = mapping->next;
  (mapping != nullptr ? mapping : add_record(first_mapping))->range.set(start, size);
}

void remove_guarded_mapping(const std::byte* start) noexcept {
  const ForkGate gate;
  for (GuardedMapping* mapping = first_mapping; mapping != nullptr; mapping = mapping->next) {
    if (mapping->range.contains(reinterpret_cast<std::uintptr_t>(start))) mapping->range.size = 0;
  }
}

LocalHold& unguarded(LocalHold& local) noexcept {
  return local.is_guarded ? *StorageAccess::local(static_cast<GuardedHold&>(local).source) : local;
}

Storage guard_storage(const Storage& storage, const std::string& origin) {
  LocalHold& given = *StorageAccess::local(storage);
  const LocalHold& source = unguarded(given);
  const Region& region = source.member->region();

  const ForkGate gate;
  const char* interned = intern(origin);
  if (first_unused_hold == nullptr) first_unused_hold = add_record(first_hold);
  auto& hold =
      static_cast<GuardedHold&>(*std::exchange(first_unused_hold, first_unused_hold->next_unused));
  hold.source = given.is_guarded ? static_cast<GuardedHold&>(given).source : storage;
  hold.is_guarded = true;
  hold.member = source.member;
  hold.hold.slot = source.hold.slot;
  hold.data = region.read_only_base + region.offset_of(source.data);
  hold.size = source.size;
  hold.generation = source.generation;
  hold.handles = 1;
  hold.origin = interned;
  hold.range.set(hold.data, hold.size);
  return StorageAccess::wrap(hold);
}

void drop_guarded(LocalHold& local) noexcept {
  if (local.handles.fetch_sub(1) != 1) return;
  auto& hold = static_cast<GuardedHold&>(local);
  // This is declared first, because the last handle to a domain must not end under the gate.
  const Storage source = std::move(hold.source);
  const ForkGate gate;
  hold.range.size = 0;
  hold.next_unused = std::exchange(first_unused_hold, &hold);
}

bool is_in_guarded_mapping(std::uintptr_t address) noexcept {
  const GuardedMapping* mapping = first_mapping;
  while (mapping != nullptr && !mapping->range.contains(address)) mapping = mapping->next;
  return mapping != nullptr;
}

Origins find_origins(std::uintptr_t address) noexcept {
  Origins origins{};
  std::size_t count = 0;
  for (const GuardedHold* hold = first_hold; hold != nullptr; hold = hold->next) {
    if (count == origins.size()) break;
    if (!hold->range.contains(address)) continue;
    const char* origin = hold->origin;
    if (std::ranges::find(origins, origin) == origins.end()) origins[count++] = origin;
  }
  return origins;
}

}  // namespace tensorlease::detail
