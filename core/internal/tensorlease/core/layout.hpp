// SPDX-License-Identifier: Apache-2.0
// Everything that lives in a domain's file. Change `layout_version` with any change to these types,
// or to what ipc/ keeps in a named object's body or control storage.
//
//   | Header | members | chunks | named objects | slots | storages | overflow | extents | heap ...
//   \_ committed at creation __/ \_ committed up to each table's high-water mark _/ \_ by chunk
//
// Every record is all zero bytes at first. Index 0 of slots, storages, overflow and extents is
// unused, so that 0 means "none".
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
/// Release 0.1.0 has version 1, and release 0.2.0 has the current version.
inline constexpr std::uint32_t layout_version = 3;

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

/// A field that is guarded by the cold lock, or by a hold on its storage. It is atomic only so that
/// statistics can read it without the lock, which is why its accesses are relaxed.
template <typename T>
class Guarded {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): it reads like the plain field it stands for
  operator T() const noexcept { return get(); }
  [[nodiscard]] T get() const noexcept { return value_.load(std::memory_order_relaxed); }
  /// Stores a value that stays even if the writer dies. `Transaction::set` would be undone.
  void overwrite(T value) noexcept { value_.store(value, std::memory_order_relaxed); }

 private:
  static_assert(std::atomic<T>::is_always_lock_free);
  std::atomic<T> value_;
};

/// Text that may be read while it changes. At worst, a reader gets a mixture of the old and the new
/// text.
template <std::size_t Capacity>
struct SharedText {
  Guarded<std::uint32_t> size;
  std::array<Guarded<char>, Capacity> bytes;
};

/// The record of one member id, which successive members reuse.
struct alignas(cache_line) MemberRecord {
  std::atomic<std::uint64_t> epoch;  ///< The epoch is odd from joining until reaping.
  /// The top 20 bits are the low bits of the epoch in which the member used a device. The other 44
  /// are the time in ms at which it was found dead, or 0.
  std::atomic<std::uint64_t> quarantine;
  Guarded<std::int32_t> pid;
  SharedText<104> command;
};

/// The holds on one storage. An overflow block has the same form, but does not use the state.
struct alignas(cache_line) Slot {
  static constexpr int generation_bits = 40;
  static constexpr std::uint64_t one_version = std::uint64_t{1} << generation_bits;

  std::atomic<std::uint64_t> state;  ///< | version: 24 bits | generation: 40 bits |
  std::array<SharedWord, 6> words;
  std::atomic<std::uint32_t> overflow;
};

enum class StorageKind : std::uint32_t {
  unused,
  data,      ///< The storage has a user's bytes, or the body of a large message.
  control,   ///< Members hold this while they have a named object open. The tag is the object's id.
  attached,  ///< The storage lives as long as the named object in its `owner`.
  pin,       ///< This has no bytes. The members that pinned the chunk in its tag hold it.
  device,    ///< The extent describes `size` bytes of the device block whose number is the tag.
  block,     ///< This stands for `size` bytes of device memory. Exporter and importers hold it.
};

/// Selects the backend of a device storage. The values are those of DLPack's `DLDeviceType`.
enum DeviceType : std::uint32_t { cuda_device = 2 };
inline constexpr std::uint32_t max_device_types = 32;

/// Says where a slot's bytes are. It is separate from the `Slot` so that a hand-off, which writes
/// the slot, only reads this cache line.
struct StorageRecord {
  Guarded<std::uint64_t> offset;
  Guarded<std::uint64_t> size;
  Guarded<HoldWord> owner;  ///< The owner is the producer, or an attached storage's named object.
  Guarded<StorageKind> kind;
  Guarded<std::uint32_t> extent;
  /// The tag's meaning depends on the kind. In an unused record, it is the next unused slot.
  Guarded<std::uint32_t> tag;
  // The sweep uses these two fields to tell idle storages from storages that are being recycled.
  Guarded<std::uint32_t> idle_generation;
  Guarded<std::uint32_t> idle_since;
  Guarded<DeviceType> device_type;  ///< Only a device storage has a device type.
};

/// A contiguous range of the heap, free or taken. It is linked to its neighbours and, while it is
/// free, to the other free extents of its size class.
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
  /// Returns the first class from `group` on that has a free extent, or `size_classes`.
  [[nodiscard]] std::uint32_t next_occupied_class(std::uint32_t group) const noexcept {
    while (group < size_classes) {
      const std::uint64_t bits = occupied_classes[group / 64] >> (group % 64);
      if (bits != 0) return group + std::countr_zero(bits);
      group = (group / 64 + 1) * 64;
    }
    return size_classes;
  }

  Guarded<std::uint64_t> bytes;  ///< This counts the pool's extents, both free and taken.
  std::array<Guarded<std::uint64_t>, size_classes / 64> occupied_classes;
  std::array<Guarded<std::uint32_t>, size_classes> free_extents;
};

/// Says whether 2 MiB of the heap is backed by memory.
struct Chunk {
  static constexpr HoldWord empty{0};
  static constexpr HoldWord partial{1};
  static constexpr HoldWord committed{2};

  enum class Mark : std::uint32_t {
    none,
    reserved,    ///< The chunk keeps its pages however long it is idle.
    given_back,  ///< The chunk was punched out, and has not been committed since.
  };

  /// The state is one of the constants above, or the member that is freeing the chunk's pages.
  SharedWord state;
  std::atomic<std::uint32_t> punches;  ///< This counts how often the pages were replaced.
  Guarded<std::uint32_t> freed_at;     ///< This is the tick when a part was last freed.
  Guarded<std::uint32_t> pin;          ///< This is the slot of the chunk's pin, or 0.
  Guarded<Mark> mark;                  ///< This is only a hint, so it needs no lock.
};

/// Says how many idle chunks keep their pages, and for how long. memory/retention.hpp explains it.
struct Retention {
  std::atomic<std::uint32_t> wanted_chunks;
  std::atomic<std::uint32_t> keep_ticks;
  std::atomic<std::uint32_t> has_reserved;  ///< This is 1 if any chunk may be reserved.
};

/// What a named object is. The higher values are the kinds of channel, which ipc/ defines.
enum class ObjectKind : std::uint32_t { unused, scope };

/// A named object, which holds storages on no member's behalf. Record 0 is the domain's own scope.
struct alignas(cache_line) ObjectRecord {
  std::atomic<std::uint64_t> floor;
  std::atomic<std::uint64_t> next_serial;
  Guarded<ObjectKind> kind;
  /// This is the control storage's slot. In an unused record, it is the next unused record.
  Guarded<std::uint32_t> control;
  Guarded<std::uint32_t> named;  ///< This is 0 once the name has been removed.
  /// A permanent object outlives the holds on its control storage.
  Guarded<std::uint32_t> permanent;
  SharedText<max_object_name> name;
  /// The layout of the body depends on the object's kind.
  alignas(cache_line) std::array<std::byte, 1024> body;
};

/// The changes that the holder of the cold lock has made, or is about to publish.
struct Journal {
  struct Entry {
    /// This is the field's offset in the file, plus 1 if the field has 8 bytes.
    Guarded<std::uint64_t> location;
    Guarded<std::uint64_t> value;
  };
  static constexpr std::uint32_t max_entries = 192;
  static constexpr std::uint32_t committed = ~0U;

  std::atomic<std::uint32_t> length;  ///< This is the length of `undo`, or `committed`.
  Entry redo;
  std::array<Entry, max_entries> undo;
};

/// The allocation state of a table of records.
struct TableState {
  std::atomic<std::uint32_t> used;  ///< This is the table's high-water mark.
  Guarded<std::uint32_t> first_unused;
};

using DomainId = std::array<char, 16>;

/// The start of the file.
struct Header {
  /// Identifies the file. The first two fields are the same in every layout version.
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

  alignas(cache_line) std::atomic<std::uint32_t> tick;  ///< The tick counts sweeps.
  std::atomic<std::uint32_t> members_used;
  /// These high-water marks say how far from each end of the heap chunks have been committed.
  std::atomic<std::uint32_t> bottom_chunks_used;
  std::atomic<std::uint32_t> top_chunks_used;
  std::atomic<std::uint64_t> departures_repaired;
  Guarded<std::uint32_t> collect_cursor;
  Guarded<std::uint32_t> sweep_cursor;
  std::atomic<std::uint64_t> highest_removed_version;  ///< This covers every catalog entry.
  Retention retention;

  SharedWord fd_store_lock;
  /// This is the count of departures at which the `FdStore` was last found to have nothing of a
  /// departed member.
  std::atomic<std::uint64_t> fd_store_swept;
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

/// Sets a word to `value`, unless the word is already that high.
template <typename T>
void raise_to(std::atomic<T>& word, std::type_identity_t<T> value) noexcept {
  for (T seen = word.load(); seen < value && !word.compare_exchange_weak(seen, value);) {
  }
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t power_of_two) noexcept {
  return (value + power_of_two - 1) & ~(power_of_two - 1);
}

}  // namespace tensorlease::detail
