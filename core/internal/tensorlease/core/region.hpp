// SPDX-License-Identifier: Apache-2.0
// `Region`, a domain's file as this process maps it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "tensorlease/core/fd.hpp"
#include "tensorlease/core/layout.hpp"
#include "tensorlease/core/machine.hpp"
#include "tensorlease/error.hpp"

namespace tensorlease::detail {

std::uint64_t page_size() noexcept;

/// Tables start on a multiple of this size and grow by it. It is the largest page size in use on
/// Linux.
inline constexpr std::uint64_t table_step = std::uint64_t{64} << 10;

/// The offset of each part of the file, and the size of each table. All of them follow from the
/// capacity.
struct Geometry {
  explicit Geometry(std::uint64_t heap_capacity) noexcept;

  std::uint64_t capacity;
  std::uint32_t slot_count;  ///< This also counts the storages, and the overflow blocks.
  std::uint32_t extent_count;
  std::uint32_t object_count;
  std::uint64_t members, chunks, objects, slots, storages, overflow, extents, heap, file_size;
};

/// The file system or the machine has no more pages. The allocator catches this error and adds who
/// holds the pages.
class OutOfPages : public OutOfMemory {
 public:
  using OutOfMemory::OutOfMemory;
};

/// An array in the file whose pages are committed as it grows. Even reading beyond `used()` could
/// commit a page, or raise SIGBUS.
template <typename Record>
struct Table {
  Record* records = nullptr;
  TableState* state = nullptr;
  std::atomic<std::uint64_t>* committed_bytes = nullptr;
  std::uint32_t limit = 0;

  Record& operator[](std::uint32_t index) const noexcept { return records[index]; }
  [[nodiscard]] std::uint32_t used() const noexcept { return state->used.load(); }
};

/// A domain's mapped file, with typed views of its parts. This class is thread-safe.
class Region {
 public:
  /// Makes a nameless file with an empty registry.
  static Fd create_file(const DomainPlan& plan);

  /// Maps a domain's file. Throws `DomainError` if the file is not a domain of this layout version,
  /// and `InvalidArgument` for a bad value of `TENSORLEASE_GUARD`.
  explicit Region(Fd file);
  ~Region();

  /// Returns the file's descriptor, or -1 if the program has closed it. This makes a system call.
  [[nodiscard]] int fd() const noexcept { return file_.get(); }
  void restore_file(Fd same) noexcept { file_.restore(std::move(same)); }
  [[nodiscard]] std::uint64_t capacity() const noexcept { return header->identity.capacity; }
  [[nodiscard]] Backing backing() const noexcept {
    return static_cast<Backing>(header->identity.backing);
  }
  [[nodiscard]] std::byte* base() const noexcept { return reinterpret_cast<std::byte*>(header); }
  [[nodiscard]] std::uint64_t offset_of(const void* address) const noexcept {
    return static_cast<const std::byte*>(address) - base();
  }
  [[nodiscard]] bool is_guarded() const noexcept { return read_only_base != nullptr; }

  /// Returns how much memory the whole file takes from the machine.
  [[nodiscard]] std::uint64_t committed_bytes() const;
  [[nodiscard]] std::uint64_t registry_bytes() const noexcept;
  /// Returns how much memory the registry and the non-empty chunks take, by the domain's own
  /// records.
  [[nodiscard]] std::uint64_t recorded_bytes() const noexcept;
  /// These two return how much space the file system has left, and has in all. They return nothing
  /// if it has no limit.
  [[nodiscard]] std::optional<std::uint64_t> room_in_backing() const noexcept;
  [[nodiscard]] std::optional<std::uint64_t> size_of_backing() const noexcept;

  /// Backs a page-aligned range with memory, so that touching it cannot raise SIGBUS. Throws
  /// `OutOfPages`.
  void commit(std::byte* start, std::uint64_t size) const;
  /// Tries to back the chunk at `start` with one huge page. `commit` must still follow, and has
  /// nothing left to do if this succeeded.
  static void ask_for_huge_page(std::byte* start) noexcept;
  /// Maps a committed range's pages into this process ahead of use. Returns false if some pages are
  /// missing.
  static bool populate(std::byte* start, std::uint64_t size) noexcept;
  /// Gives a range's pages back to the machine. Returns false if the system cannot do that, as
  /// under gVisor.
  [[nodiscard]] bool punch(std::byte* start, std::uint64_t size) const;
  /// Returns false once `punch` has returned false.
  [[nodiscard]] bool can_punch() const noexcept { return can_punch_.load(); }
  /// Returns the first byte from `start` on that has been touched and not punched. Returns null if
  /// there is no such byte, or if the system cannot tell.
  [[nodiscard]] std::byte* find_data(const std::byte* start) const noexcept;

  /// Sets whether a child of this process inherits the mapping. Only a child made by `fork` may
  /// inherit it, since no other child is given holds.
  void set_inherited(bool inherited) const noexcept;
  /// Makes any access to the heap from this process a segmentation fault.
  void make_heap_inaccessible() const noexcept;

  /// Commits room for `count` more records, as far as the table's limit allows. Those records must
  /// fit in one `table_step`.
  template <typename Record>
  void reserve(const Table<Record>& table, std::uint32_t count) const {
    const std::uint64_t bytes = sizeof(Record) * std::min(table.used() + count, table.limit);
    if (bytes > table.committed_bytes->load()) grow(table.records, *table.committed_bytes, bytes);
  }

  Header* header = nullptr;
  std::span<MemberRecord> members;
  std::span<Chunk> chunks;
  Table<ObjectRecord> objects;
  Table<Slot> slots;
  Table<StorageRecord> storages;  ///< This table shares its indices and its state with `slots`.
  Table<Slot> overflow;
  Table<Extent> extents;
  std::byte* heap = nullptr;
  /// With the guard on, this is a second mapping of the file, for guarded handles.
  std::byte* read_only_base = nullptr;
  /// The offset of a byte of the file that this process has locked, or -1. If a probe misses this
  /// lock, then probes prove nothing about other members' locks.
  mutable std::atomic<std::int32_t> own_lock{-1};

 private:
  void map_for_guard();
  void unmap() noexcept;
  void grow(void* records, std::atomic<std::uint64_t>& committed, std::uint64_t bytes) const;

  Fd file_;
  std::uint64_t file_size_ = 0;
  mutable std::atomic<bool> can_punch_{true};
};

/// Says which member is changing shared state, and how long it waits for a member that is stopped.
struct Context {
  const Region& region;
  HoldWord self;
  Timeout lock_timeout;
};

}  // namespace tensorlease::detail
