// SPDX-License-Identifier: Apache-2.0
// Everything that lives in a domain's file. Change `layout_version` with any change to it, or to
// what ipc/ keeps in a named object's body or control storage.
//
//   | Header | members | chunks | named objects | slots | storages | overflow | extents | heap ...
//   \_ committed at creation __/ \_ committed up to each table's high-water mark _/ \_ by chunk
//
// All zero bytes is the initial state of every record. Index 0 of slots, storages, overflow and
// extents is unused, so that 0 means "none".
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "tensorlease/core/hold_word.hpp"
#include "tensorlease/core/wait.hpp"

namespace tensorlease::detail {

inline constexpr std::uint64_t layout_magic = 0x5341454c'534e4554;  // "TENSLEAS"
inline constexpr std::uint32_t layout_version = 2;

inline constexpr std::uint32_t max_members = 4096;
inline constexpr std::uint32_t max_objects = 1U << HoldWord::id_bits;
inline constexpr std::uint32_t max_slots = 1U << 23;
inline constexpr std::size_t max_object_name = 200;

inline constexpr std::uint64_t cache_line = 64;
inline constexpr std::uint64_t chunk_size = std::uint64_t{2} << 20;
inline constexpr std::uint64_t max_capacity = std::uint64_t{1} << 45;
inline constexpr std::uint32_t size_classes = 640;
inline constexpr std::uint32_t pool_count = 8;

using SharedWord = std::atomic<HoldWord>;
static_assert(SharedWord::is_always_lock_free);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);
static_assert(std::atomic<std::uint32_t>::is_always_lock_free);
static_assert(std::atomic<char>::is_always_lock_free);

/// A field that the cold lock, or holding its storage, guards. It is atomic only so that statistics
/// may glance at it; hence relaxed.
template <typename T>
class Guarded {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): it reads like the plain field it stands for
  operator T() const noexcept { return get(); }
  [[nodiscard]] T get() const noexcept { return value_.load(std::memory_order_relaxed); }
  /// Not undone if the writer dies. `Transaction::set` is.
  void overwrite(T value) noexcept { value_.store(value, std::memory_order_relaxed); }

 private:
  static_assert(std::atomic<T>::is_always_lock_free);
  std::atomic<T> value_;
};

/// Text that may be read while it changes, giving a mixture at worst.
template <std::size_t Capacity>
struct SharedText {
  Guarded<std::uint32_t> size;
  std::array<Guarded<char>, Capacity> bytes;
};

struct alignas(cache_line) MemberRecord {
  std::atomic<std::uint64_t> epoch;  ///< odd from joining until reaping
  /// | the low bits of an epoch in which it used a device: 20 | when it was found dead, in ms: 44 |
  std::atomic<std::uint64_t> quarantine;
  Guarded<std::int32_t> pid;
  SharedText<104> command;
};

/// Who holds one storage. An overflow block has the same form, without the state.
struct alignas(cache_line) Slot {
  static constexpr int generation_bits = 40;
  static constexpr std::uint64_t one_version = std::uint64_t{1} << generation_bits;

  std::atomic<std::uint64_t> state;  ///< | version: 24 bits | generation: 40 bits |
  std::array<SharedWord, 6> words;
  std::atomic<std::uint32_t> overflow;
};

enum class StorageKind : std::uint32_t {
  unused,
  data,     ///< a user's bytes, or the body of a large message
  control,  ///< held by the members that have a named object open; the tag is the named object's id
  attached,  ///< lives as long as the named object in its `owner`
  pin,       ///< no bytes: held by the members that pinned the chunk in its tag
  device,    ///< its extent describes `size` bytes on a device; the tag numbers their block
  block,     ///< `size` bytes of device memory: held by their exporter and their importers
};

/// Where a slot's bytes are. Apart from the slot, because a hand-off only reads it.
struct StorageRecord {
  Guarded<std::uint64_t> offset;
  Guarded<std::uint64_t> size;
  Guarded<HoldWord> owner;  ///< the producer, or an attached storage's named object
  Guarded<StorageKind> kind;
  Guarded<std::uint32_t> extent;
  Guarded<std::uint32_t> tag;  ///< by kind; the next unused slot when unused
  // The sweep's own notes, to tell idle storages from those being recycled.
  Guarded<std::uint32_t> idle_generation;
  Guarded<std::uint32_t> idle_since;
};

/// A run of the heap, free or taken, linked to its neighbours and to others of its size class.
struct Extent {
  Guarded<std::uint64_t> offset;
  Guarded<std::uint64_t> size;
  Guarded<std::uint32_t> before;
  Guarded<std::uint32_t> after;
  Guarded<std::uint32_t> previous_free;
  Guarded<std::uint32_t> next_free;
  Guarded<std::uint32_t> is_free;
  Guarded<std::uint32_t> pool;
};

/// The extents that are set aside for one range of sizes.
struct Pool {
  /// The first class from `group` on that has a free extent, or `size_classes`.
  [[nodiscard]] std::uint32_t next_occupied_class(std::uint32_t group) const noexcept {
    while (group < size_classes) {
      const std::uint64_t bits = occupied_classes[group / 64] >> (group % 64);
      if (bits != 0) return group + std::countr_zero(bits);
      group = (group / 64 + 1) * 64;
    }
    return size_classes;
  }

  Guarded<std::uint64_t> bytes;  ///< of its extents, free or taken
  std::array<Guarded<std::uint64_t>, size_classes / 64> occupied_classes;
  std::array<Guarded<std::uint32_t>, size_classes> free_extents;
};

/// Whether 2 MiB of the heap is backed by memory.
struct Chunk {
  static constexpr HoldWord empty{0};
  static constexpr HoldWord partial{1};
  static constexpr HoldWord committed{2};

  SharedWord state;                    ///< one of those, or the member that is punching it
  std::atomic<std::uint32_t> punches;  ///< how often its pages have been replaced
  Guarded<std::uint32_t> freed_at;     ///< the tick at which a part of it was last freed
  Guarded<std::uint32_t> pin;          ///< a slot
};

/// What a named object is. The higher values are the kinds of channel, which ipc/ defines.
enum class ObjectKind : std::uint32_t { unused, scope };

/// A named thing that holds storages on no member's behalf. ObjectRecord 0 is the domain's own
/// scope.
struct alignas(cache_line) ObjectRecord {
  std::atomic<std::uint64_t> floor;
  std::atomic<std::uint64_t> next_serial;
  Guarded<ObjectKind> kind;
  Guarded<std::uint32_t> control;    ///< a slot; the next unused named object when unused
  Guarded<std::uint32_t> named;      ///< whether its name still finds it
  Guarded<std::uint32_t> permanent;  ///< whether it outlives the holds on its control storage
  SharedText<max_object_name> name;
  alignas(cache_line) std::array<std::byte, 1024> body;  ///< laid out by its kind
};

/// What the holder of the cold lock has changed, or is about to publish.
struct Journal {
  struct Entry {
    Guarded<std::uint64_t> place;  ///< offset in the file, plus 1 if the field has 8 bytes
    Guarded<std::uint64_t> value;
  };
  static constexpr std::uint32_t max_entries = 192;
  static constexpr std::uint32_t committed = ~0U;

  std::atomic<std::uint32_t> length;  ///< of `undo`, or `committed`
  Entry redo;
  std::array<Entry, max_entries> undo;
};

struct TableState {
  std::atomic<std::uint32_t> used;  ///< the high-water mark
  Guarded<std::uint32_t> first_unused;
};

using DomainId = std::array<char, 16>;

struct Header {
  /// Its first two fields are the same in every layout version.
  struct Identity {
    std::uint64_t magic;
    std::uint32_t version;
    std::uint32_t backing;
    std::uint64_t capacity;
    DomainId id;
    std::uint64_t capacity_is_explicit = 0;
  } identity;

  alignas(cache_line) SharedWord lock;
  EventCount unlocked;

  alignas(cache_line) std::atomic<std::uint32_t> tick;  ///< counts sweeps
  std::atomic<std::uint32_t> members_used;
  /// High-water marks: how far from each end of the heap chunks have been committed.
  std::atomic<std::uint32_t> bottom_chunks_used;
  std::atomic<std::uint32_t> top_chunks_used;
  std::atomic<std::uint64_t> departures_repaired;
  Guarded<std::uint32_t> collect_cursor;
  Guarded<std::uint32_t> sweep_cursor;
  std::atomic<std::uint64_t> highest_removed_version;  ///< of any entry of the catalog

  SharedWord fd_store_lock;
  std::atomic<std::uint64_t> fd_store_swept;  ///< the count of departures that left nothing in it
  std::atomic<std::uint32_t> fd_store_tick;

  TableState objects;
  TableState slots;
  TableState overflow;
  TableState extents;
  std::array<std::atomic<std::uint64_t>, 5> committed_table_bytes;

  std::array<Pool, pool_count> pools;
  Journal journal;
};

static_assert(offsetof(Header::Identity, magic) == 0 && offsetof(Header::Identity, version) == 8);
static_assert(offsetof(Header, identity) == 0 && offsetof(Header, lock) == 64);
static_assert(sizeof(MemberRecord) == 128 && sizeof(Slot) == 64 && sizeof(StorageRecord) == 48);
static_assert(sizeof(Extent) == 40 && sizeof(Chunk) == 24 && sizeof(ObjectRecord) == 1280);

template <std::size_t Capacity>
void write_text(SharedText<Capacity>& shared, std::string_view text) noexcept {
  text = text.substr(0, Capacity);
  for (std::size_t i = 0; i < text.size(); ++i) shared.bytes[i].overwrite(text[i]);
  shared.size.overwrite(static_cast<std::uint32_t>(text.size()));
}

template <std::size_t Capacity>
std::string read_text(const SharedText<Capacity>& shared) {
  return {shared.bytes.begin(), shared.bytes.begin() + shared.size.get()};
}

/// Raises a word that only ever rises.
template <typename T>
void raise_to(std::atomic<T>& word, std::type_identity_t<T> value) noexcept {
  for (T seen = word.load(); seen < value && !word.compare_exchange_weak(seen, value);) {
  }
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t power_of_two) noexcept {
  return (value + power_of_two - 1) & ~(power_of_two - 1);
}

}  // namespace tensorlease::detail
