// SPDX-License-Identifier: Apache-2.0
// Checks dtypes, shapes and strides, and copies the elements of a strided view.
#include "tensorlease/core/shape.hpp"

#include <algorithm>
#include <cstring>

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// This limit leaves room to add two bit counts and round them.
constexpr std::int64_t most_bits = std::int64_t{1} << 61;

// Multiplies in place, and returns false if the product reaches `most_bits`.
bool multiply(std::int64_t& product, std::int64_t factor) noexcept {
  return !__builtin_mul_overflow(product, factor, &product) && product < most_bits &&
         product > -most_bits;
}

std::size_t alignment_of(DType dtype) noexcept {
  const unsigned scalar_bytes = dtype.bits / (dtype.code == DType::Code::complex ? 16U : 8U);
  return dtype.bits % 8 == 0 && (scalar_bytes & (scalar_bytes - 1)) == 0
             ? std::max(scalar_bytes, 1U)
             : 1;
}

// Every tensor passes the checks below, so their errors are built out of line.

[[noreturn, gnu::noinline]] void throw_bad_shape(Dims shape, DType dtype) {
  if (!is_valid(dtype)) throw InvalidArgument(cat("there is no dtype ", to_string(dtype)));
  if (shape.size() > Tensor::max_ndim) {
    throw InvalidArgument(
        cat("the shape has ", shape.size(), " dimensions, but the limit is ", Tensor::max_ndim));
  }
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    throw InvalidArgument(cat("the shape ", format_dims(shape), " has a negative size"));
  }
  throw InvalidArgument(cat("the size of a ", to_string(dtype), " tensor of shape ",
                            format_dims(shape), " overflows"));
}

[[noreturn, gnu::noinline]] void throw_outside(std::size_t size, DType dtype, Dims shape,
                                               Dims strides, std::size_t byte_offset) {
  throw InvalidArgument(cat("a ", to_string(dtype), " view of shape ", format_dims(shape),
                            strides.empty() ? "" : " and strides " + format_dims(strides),
                            " at byte ", byte_offset, " reaches outside its storage of ", size,
                            " bytes"));
}

[[noreturn, gnu::noinline]] void throw_misaligned(DType dtype, std::size_t byte_offset) {
  throw InvalidArgument(cat("a ", to_string(dtype), " view at byte ", byte_offset,
                            " is not aligned to ", alignment_of(dtype), " bytes"));
}

// Calls `visit(index)` with the index, in elements from element zero, of each position in order.
template <typename Visit>
void walk(Dims shape, Dims strides, std::int64_t index, Visit& visit) {
  if (shape.empty()) return visit(index);
  for (std::int64_t i = 0; i < shape[0]; ++i) {
    if (shape.size() == 1) {
      visit(index + i * strides[0]);
    } else {
      walk(shape.subspan(1), strides.subspan(1), index + i * strides[0], visit);
    }
  }
}

// Copies each contiguous run of elements. `run_size` is a compile-time constant where it can be, so
// that its `memcpy` is one move.
template <typename Size>
void copy_runs(std::byte* to, const std::byte* from, Dims shape, Dims strides,
               std::int64_t element_size, Size run_size) {
  if (shape.empty()) {
    std::memcpy(to, from, run_size);
    return;
  }
  // A write of bytes may alias anything, so the innermost loop keeps its state in local variables.
  auto copy_row = [&](std::int64_t index) {
    std::byte* target = to;
    const std::byte* source = from + index * element_size;
    const std::int64_t count = shape.back();
    const std::int64_t step = strides.back() * element_size;
    const Size size = run_size;
    for (std::int64_t at = 0; at < count; ++at, target += size) {
      std::memcpy(target, source + at * step, size);
    }
    to = target;
  };
  walk(shape.first(shape.size() - 1), strides.first(shape.size() - 1), 0, copy_row);
}

// Copies elements that are not whole bytes. Such elements fill each byte from its lowest bit.
void copy_bits(std::byte* to, const std::byte* from, Dims shape, Dims strides, std::int64_t bits) {
  std::int64_t written = 0;
  auto copy_element = [&](std::int64_t index) {
    for (std::int64_t bit = index * bits; bit < (index + 1) * bits; ++bit, ++written) {
      if (written % 8 == 0) to[written / 8] = std::byte{0};
      to[written / 8] |= ((from[bit >> 3] >> (bit & 7)) & std::byte{1}) << (written % 8);
    }
  };
  walk(shape, strides, 0, copy_element);
}

}  // namespace

bool is_valid(DType dtype) noexcept {
  const auto code = static_cast<std::size_t>(dtype.code);
  return code < dtype_families.size() && dtype.element_bits() != 0 &&
         (dtype_families[code].fixed_bits == 0 || dtype_families[code].fixed_bits == dtype.bits);
}

std::uint64_t contiguous_bytes(Dims shape, DType dtype) {
  if (!is_valid(dtype) || shape.size() > Tensor::max_ndim) throw_bad_shape(shape, dtype);
  std::int64_t bits = dtype.element_bits();
  bool empty = false;
  for (const std::int64_t size : shape) {
    if (size == 0) {
      empty = true;
    } else if (size < 0 || !multiply(bits, size)) {
      throw_bad_shape(shape, dtype);
    }
  }
  return empty ? 0 : static_cast<std::uint64_t>(bits + 7) / 8;
}

bool is_row_major(Dims shape, Dims strides) noexcept {
  bool matches = true;
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 0) return true;
    matches &= shape[dim] == 1 || strides[dim] == stride;
    stride *= shape[dim];
  }
  return matches;
}

Reach reach_of(Dims shape, Dims strides, DType dtype) {
  if (strides.size() != shape.size()) {
    throw InvalidArgument(cat("the shape ", format_dims(shape), " needs ", shape.size(),
                              " strides, but has ", format_dims(strides)));
  }
  std::int64_t begin = 0;
  std::int64_t end = dtype.element_bits();
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    std::int64_t bits = strides[dim];
    const bool fits = multiply(bits, dtype.element_bits()) &&
                      multiply(bits, std::max<std::int64_t>(shape[dim] - 1, 0));
    if (fits) (bits < 0 ? begin : end) += bits;
    if (!fits || end - begin >= most_bits) {
      throw InvalidArgument(cat("the strides ", format_dims(strides), " overflow for the shape ",
                                format_dims(shape)));
    }
  }
  return {begin >> 3, (end + 7) >> 3};
}

void check_view(std::size_t size, DType dtype, Dims shape, Dims strides, std::size_t byte_offset) {
  const auto bytes = static_cast<std::int64_t>(contiguous_bytes(shape, dtype));
  Reach reach{0, bytes};
  if (!strides.empty()) reach = reach_of(shape, strides, dtype);
  if (bytes == 0) reach = {0, 0};
  if (byte_offset > size || static_cast<std::size_t>(-reach.begin) > byte_offset ||
      static_cast<std::size_t>(reach.end) > size - byte_offset) {
    throw_outside(size, dtype, shape, strides, byte_offset);
  }
  if (byte_offset != 0 && (byte_offset & (alignment_of(dtype) - 1)) != 0) {
    throw_misaligned(dtype, byte_offset);
  }
}

void copy_elements(std::byte* to, const std::byte* from, Dims shape, Dims strides,
                   DType dtype) noexcept {
  if (std::ranges::count(shape, 0) != 0) return;
  // The trailing dimensions that are contiguous form one run.
  std::size_t outer = shape.size();
  std::int64_t run = 1;
  for (; outer > 0 && (shape[outer - 1] == 1 || strides[outer - 1] == run); --outer) {
    run *= shape[outer - 1];
  }
  const std::int64_t bits = dtype.element_bits();
  if (bits % 8 != 0 && outer != 0) return copy_bits(to, from, shape, strides, bits);

  const auto copy = [&](auto run_size) {
    copy_runs(to, from, shape.first(outer), strides.first(outer), bits / 8, run_size);
  };
  switch (const std::size_t run_size = (run * bits + 7) / 8) {
    case 1:
      return copy(std::integral_constant<std::size_t, 1>());
    case 2:
      return copy(std::integral_constant<std::size_t, 2>());
    case 4:
      return copy(std::integral_constant<std::size_t, 4>());
    case 8:
      return copy(std::integral_constant<std::size_t, 8>());
    default:
      return copy(run_size);
  }
}

}  // namespace tensorlease::detail
