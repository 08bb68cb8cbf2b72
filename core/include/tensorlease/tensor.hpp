// SPDX-License-Identifier: Apache-2.0
// `Tensor`, a typed and strided view of a storage.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "tensorlease/dtype.hpp"
#include "tensorlease/export.hpp"
#include "tensorlease/storage.hpp"

namespace tensorlease {

/// A borrowed list of sizes or strides: a `std::span` that also takes `{2, 3}` and compares by
/// value. Like any span, it must not outlive the values that it refers to.
class Dims : public std::span<const std::int64_t> {
 public:
  using std::span<const std::int64_t>::span;
  // NOLINTBEGIN(google-explicit-constructor): converting is this type's purpose
  constexpr Dims(std::initializer_list<std::int64_t> values) noexcept
      : span(values.begin(), values.size()) {}
  constexpr Dims(std::span<const std::int64_t> values) noexcept : span(values) {}
  // NOLINTEND(google-explicit-constructor)
  friend constexpr bool operator==(Dims a, Dims b) noexcept {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }
};

/// A strided view of a storage. Copying a tensor, or taking a view of it, copies no element.
///
/// A tensor never changes after construction, so threads may share it. Its elements are plain
/// shared memory: every holder sees every write. Wrong arguments throw `InvalidArgument`.
class TENSORLEASE_API Tensor {
 public:
  static constexpr std::size_t max_ndim = 64;

  /// Makes a null tensor, which has no storage and cannot be sent.
  Tensor() noexcept = default;

  /// Makes a view of `storage`. Strides count elements, may be zero or negative, and default to
  /// row-major. Throws if an element would lie outside the storage or be misaligned.
  Tensor(Storage storage, DType dtype, Dims shape, Dims strides = {}, std::size_t byte_offset = 0);

  [[nodiscard]] const Storage& storage() const noexcept { return storage_; }
  [[nodiscard]] DType dtype() const noexcept { return dtype_; }
  [[nodiscard]] std::size_t ndim() const noexcept { return storage_ ? ndim_ : 0; }
  [[nodiscard]] Dims shape() const noexcept { return {dims(), ndim()}; }
  [[nodiscard]] Dims strides() const noexcept { return {dims() + ndim(), ndim()}; }
  [[nodiscard]] std::size_t byte_offset() const noexcept { return byte_offset_; }
  [[nodiscard]] std::int64_t numel() const noexcept;
  /// Returns how many bytes the elements would take if they were contiguous.
  [[nodiscard]] std::size_t nbytes() const noexcept;
  [[nodiscard]] bool is_contiguous() const noexcept;
  explicit operator bool() const noexcept { return static_cast<bool>(storage_); }

  /// Returns the address of the element at index zero.
  [[nodiscard]] void* data() const { return storage_.data() + byte_offset_; }
  /// Returns that address as a `T*`. Throws unless `T` matches the tensor's dtype.
  template <typename T>
  [[nodiscard]] T* data() const {
    if (dtype_of<T>() != dtype_) throw_wrong_type(dtype_of<T>());
    return static_cast<T*>(data());
  }

  /// Returns a view of the indices `start`, `start + step`, ... below `stop` of dimension `dim`,
  /// where `0 <= start <= stop <= shape()[dim]` and `step >= 1`.
  [[nodiscard]] Tensor slice(std::size_t dim, std::int64_t start, std::int64_t stop,
                             std::int64_t step = 1) const;
  /// Returns a view of one index of dimension `dim`. The result lacks that dimension.
  [[nodiscard]] Tensor select(std::size_t dim, std::int64_t index) const;
  [[nodiscard]] Tensor transpose(std::size_t dim0, std::size_t dim1) const;
  /// Returns a view of the elements with another shape. The tensor must be contiguous.
  [[nodiscard]] Tensor reshape(Dims shape) const;
  /// Returns a view of the same bytes as another dtype. If the element size differs, the tensor
  /// must be contiguous, and its last dimension is rescaled.
  [[nodiscard]] Tensor view(DType dtype) const;

 private:
  static constexpr std::size_t inline_ndim = 5;

  [[nodiscard]] const std::int64_t* dims() const noexcept {
    return ndim_ <= inline_ndim ? inline_dims_.data() : spilled_dims_.data();
  }
  [[noreturn]] void throw_wrong_type(DType asked) const;

  Storage storage_;
  DType dtype_;
  std::uint32_t ndim_ = 0;
  std::size_t byte_offset_ = 0;
  // One of these two has the shape, followed by the strides.
  std::array<std::int64_t, 2 * inline_ndim> inline_dims_{};
  std::vector<std::int64_t> spilled_dims_;
};

}  // namespace tensorlease
