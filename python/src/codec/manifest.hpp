// SPDX-License-Identifier: Apache-2.0
// The manifest, which is the part of a payload that says which Python array each tensor becomes.
// Each array has one record:
//
//   | flags | index of a tensor of the message | numpy's type number | place |
//
// Only a numpy array has a type number, and only a record with one of the last two flags below has
// a place.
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

/// Returns the arrays that the rest of `in` describes, in order.
std::vector<nb::object> read_arrays(const Message& message, Reader& in, Writability writability);

/// Reads an index from `in`, and returns that tensor, which must be a row of bytes on the host.
const Tensor& read_byte_row(const Message& message, Reader& in);

}  // namespace manifest

}  // namespace tensorlease::python
