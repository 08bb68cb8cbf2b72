// SPDX-License-Identifier: Apache-2.0
// The part of a payload that says what each array of a message was. Each has one record:
//
//   | flags | index of a tensor of the message | numpy's type number | place |
//
// Only a numpy array has a type number. Only a record with a flag that says so has a place.
#pragma once

#include <cstdint>
#include <vector>

#include "arrays/arrays.hpp"
#include "codec/wire.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease::python {

/// Whether received arrays may be written, where their library can forbid it.
enum class Access : std::uint8_t { as_sent, read_only };

namespace manifest {

inline constexpr std::uint8_t library_mask = 3;
inline constexpr std::uint8_t is_read_only = 4;
/// The place is the offset and the size of the array's torch storage, within the tensor's storage.
inline constexpr std::uint8_t has_torch_storage = 8;
/// The tensor is a row of bytes with many arrays in it. The place is the array's offset in that
/// row, its number of dimensions, and the size and the stride of each.
inline constexpr std::uint8_t is_within_tensor = 16;

/// The arrays that the rest of `in` describes, in order.
std::vector<nb::object> read_arrays(const Message& message, Reader& in, Access access);

/// The message's tensor whose index comes next in `in`. It must be a row of bytes on the host.
const Tensor& read_byte_row(const Message& message, Reader& in);

}  // namespace manifest

}  // namespace tensorlease::python
