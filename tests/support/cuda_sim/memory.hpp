// SPDX-License-Identifier: Apache-2.0
// This file declares the simulated driver's memory and addresses.
//
// Device memory is an anonymous file, mapped where only the simulation looks. The addresses that
// callers get lie in a reservation that the host cannot touch. Bytes are stored XORed with the
// poison, so that pages which were never written, or were punched out, read as poison for free.
#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "support/cuda_sim/driver.hpp"

namespace cuda_sim {

inline constexpr std::size_t page_size = 4096;
inline constexpr std::size_t block_size = std::size_t{2} << 20;

constexpr unsigned bit(int device) { return 1U << device; }
constexpr std::size_t round_up(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

/// Owns a descriptor, and a mapping of its whole file.
struct File {
  static int create(std::size_t size);

  /// Refuses a file that is not `expected` bytes long.
  File(int descriptor, std::size_t expected);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int fd;
  std::size_t size;
  std::uint8_t* start = nullptr;
};

/// Records a write that a process has queued, so that the write can land after that process has
/// died.
struct QueuedWrite {
  std::atomic<pid_t> writer;
  std::size_t offset;
  std::size_t size;
  std::atomic<std::int64_t> due;
};

/// A block is a piece of physical device memory.
struct Block {
  /// The header is the first page of the block's file.
  struct Header {
    static constexpr std::uint64_t expected_magic = 0x6375'6461'2d73'696d;

    std::uint64_t magic;
    std::uint64_t id;
    pid_t creator;
    int device;
    CUmemAllocationHandleType handle_types;
    std::array<QueuedWrite, 120> writes;
  };
  static_assert(sizeof(Header) <= page_size);

  /// Allocates a new block.
  Block(int device, std::size_t size);
  /// Takes over a descriptor of a block that exists.
  explicit Block(int fd);
  ~Block();

  [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(file.start); }
  [[nodiscard]] std::uint8_t* data() const { return file.start + page_size; }
  [[nodiscard]] std::size_t size() const { return file.size - page_size; }
  void poison(std::size_t offset, std::size_t count) const;

  File file;
  bool imported;
};

/// A range is a span of addresses with memory behind them.
struct Range {
  /// A registration has two ranges: its host addresses, and an alias for the device.
  enum class Kind { legacy, pool, imported, vmm, managed, host, registered, alias };

  Kind kind;
  CUdeviceptr base;
  std::size_t size;
  std::uint8_t* data;
  int device;
  std::shared_ptr<Block> block = nullptr;  // This is null for host memory.
  unsigned readers = ~0U;                  // These two fields have a bit for each device.
  unsigned writers = ~0U;
  // This is a mapping's handle, or the base of a registration's other range.
  std::uint64_t link = 0;
  std::uint64_t buffer_id = new_id();
};

/// A reservation is a span of device addresses that is set aside.
struct Reservation {
  std::size_t size;
  bool by_caller;
};

std::map<CUdeviceptr, Range>& ranges();
std::map<CUdeviceptr, Reservation>& reservations();

/// Returns the entry of a map of ranges or reservations that contains `address`, or null.
template <typename Map>
typename Map::value_type* entry_at(Map& map, CUdeviceptr address) {
  auto after = map.upper_bound(address);
  if (after == map.begin()) return nullptr;
  --after;
  return address - after->first < after->second.size ? &*after : nullptr;
}

Range* range_at(CUdeviceptr address);
/// Returns the range that contains `address`, and refuses the call if there is none.
Range& existing_range_at(CUdeviceptr address);
Range& add_range(Range range);
bool overlaps_a_range(CUdeviceptr base, std::size_t size);
/// Takes the lowest addresses that are free.
CUdeviceptr reserve(std::size_t size, std::size_t alignment = block_size, bool by_caller = false);
bool is_device_address(CUdeviceptr address);

/// Aborts if queued work uses the range, which `call` is about to take away.
void require_unused(const Range& range, const char* call);
/// Aborts if another process has this allocation open, and makes its handle stale.
void withdraw_export(const Range& range);
/// Aborts if the pages of this registration are not the ones that were registered.
void require_same_pages(const Range& range);
std::size_t capacity();
void free_all(int device);
void land_late_writes();

}  // namespace cuda_sim
