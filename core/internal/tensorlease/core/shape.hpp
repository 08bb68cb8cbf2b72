// SPDX-License-Identifier: Apache-2.0
// The arithmetic of shapes and strides, checked for overflow. It counts bits, since some dtypes are
// narrower than a byte.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tensorlease/tensor.hpp"

namespace tensorlease::detail {

TENSORLEASE_API bool is_valid(DType dtype) noexcept;

/// Returns the size of a contiguous tensor. Throws `InvalidArgument` for a bad dtype or shape.
std::uint64_t contiguous_bytes(Dims shape, DType dtype);

TENSORLEASE_API bool is_row_major(Dims shape, Dims strides) noexcept;

/// The bytes that a view with elements touches, counted from its element zero.
struct Reach {
  std::int64_t begin;
  std::int64_t end;
};

/// Returns a view's reach. Throws `InvalidArgument` if there is not one stride per dimension, or if
/// the strides overflow.
TENSORLEASE_API Reach reach_of(Dims shape, Dims strides, DType dtype);

/// Throws `InvalidArgument` unless the view is valid, aligned and within a storage of `size` bytes.
/// Empty strides mean that the view is row-major.
void check_view(std::size_t size, DType dtype, Dims shape, Dims strides, std::size_t byte_offset);

/// Copies a view's elements to contiguous memory. The view must have passed `reach_of`.
void copy_elements(std::byte* to, const std::byte* from, Dims shape, Dims strides,
                   DType dtype) noexcept;

}  // namespace tensorlease::detail
