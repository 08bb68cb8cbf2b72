// SPDX-License-Identifier: Apache-2.0
// The layouts of the few classes of libc10 that this module reads or changes without linking it.
// Each user first checks a sample against them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorlease::python::c10 {

using Deleter = void (*)(void*);

/// Like torch's class, this is returned through a hidden pointer. The deleter is given the context,
/// and is not called if that is null.
struct DataPtr {
  void* data;
  Deleter deleter;
  void* context;
  std::int8_t device_type;
  std::int8_t device_index;
};

/// This is only the start of torch's class.
struct StorageImpl {
  void* const* functions;
  std::uint64_t reference_counts;
  DataPtr memory;
};

inline DataPtr& memory_of(const void* storage_implementation) noexcept {
  return static_cast<StorageImpl*>(const_cast<void*>(storage_implementation))->memory;
}

/// An allocator starts with its table of virtual functions.
struct Allocator {
  void* const* functions;
};

// These are positions in that table.
inline constexpr std::size_t allocate_slot = 2;
inline constexpr std::size_t is_simple_slot = 3;
inline constexpr std::size_t raw_deleter_slot = 4;

using Allocate = DataPtr (*)(Allocator*, std::size_t);
/// The function in `is_simple_slot` has a name, and so vouches for the functions around it.
inline constexpr const char* is_simple_symbol =
    "_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE";

}  // namespace tensorlease::python::c10
