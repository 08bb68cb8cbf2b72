// SPDX-License-Identifier: Apache-2.0
// The manifest, which is the part of a payload that says which Python array each tensor becomes.
// Each array has one record:
//
//   | flags | index of a tensor of the message | numpy's type number | place |
//
// Only a numpy array has a type number, and only a record with a flag below that describes a
// place has one.
#pragma once

#include <cstdint>
#include <vector>

#include "arrays/arrays.hpp"
#include "codec/payload_io.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease::python {

/// Whether received arrays may be written, where their library can forbid it.
enum class Writability : std::uint8_t { as_sent, read_only };

namespace manifest {

inline constexpr std::uint8_t library_mask = 3;
inline constexpr std::uint8_t is_read_only = 4;
/// With this flag, the place is the offset and the size of the array's torch storage, within the
/// tensor's storage.
inline constexpr std::uint8_t has_torch_storage = 8;
/// With this flag, the tensor is a pack of many arrays, as a row of bytes. The place is the array's
/// offset in that row, its number of dimensions, and the size and the stride of each dimension.
/// This saves a `Tensor` and a protobuf `TensorMeta` for each tiny array, on both sides.
inline constexpr std::uint8_t is_within_tensor = 16;
/// With this flag, a numpy array arrives as a private value. The tensor is a row of bytes, and the
/// place is the array's offset in that row, its number of dimensions, and the size of each. A torch
/// tensor with this flag has no elements and no place, and arrives on a new storage that can grow.
inline constexpr std::uint8_t is_value = 32;
/// This flag goes with `is_value`, whose elements are otherwise in row-major order.
inline constexpr std::uint8_t is_column_major = 64;

/// Writes the start of a record. `index` is that of a tensor of the message.
inline void write_record(Writer& out, Library library, std::uint8_t flags, std::uint32_t index) {
  out.put(static_cast<std::uint8_t>(static_cast<std::uint8_t>(library) | flags));
  out.put_size(index);
}

/// Writes a whole record with the flag `has_torch_storage`.
inline void write_torch_view(Writer& out, std::uint32_t index, std::uint64_t storage_offset,
                             std::uint64_t storage_size) {
  write_record(out, Library::torch, has_torch_storage, index);
  out.put_size(storage_offset);
  out.put_size(storage_size);
}

/// Returns the arrays that the rest of `in` describes, in order.
std::vector<nb::object> read_arrays(const Message& message, Reader& in, Writability writability);

/// Reads an index from `in`, and returns that tensor, which must be a row of bytes on the host.
const Tensor& read_byte_row(const Message& message, Reader& in);

}  // namespace manifest

}  // namespace tensorlease::python
