// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/tensor.hpp>

#include "checks.hpp"

void use_tensor_header() {
  using namespace tensorlease;
  {
    static_assert(sizeof(tensorlease::Dims) > 0);
    static_assert(std::is_convertible_v<tensorlease::Dims*, std::span<const std::int64_t>*>);
    CALL((tensorlease::Dims(value<std::initializer_list<std::int64_t>>())), tensorlease::Dims);
    static_assert(noexcept(tensorlease::Dims(value<std::initializer_list<std::int64_t>>())));
    CALL((tensorlease::Dims(value<std::span<const std::int64_t>>())), tensorlease::Dims);
    static_assert(noexcept(tensorlease::Dims(value<std::span<const std::int64_t>>())));
    CALL((value<tensorlease::Dims>() == value<tensorlease::Dims>()), bool);
    static_assert(noexcept(value<tensorlease::Dims>() == value<tensorlease::Dims>()));
  }
  {
    static_assert(sizeof(tensorlease::Tensor) > 0);
    { constexpr const std::size_t expected = 64;
      static_assert(std::is_same_v<decltype(tensorlease::Tensor::max_ndim), decltype(expected)>);
      static_assert(tensorlease::Tensor::max_ndim == expected); }
    CALL((tensorlease::Tensor()), tensorlease::Tensor);
    static_assert(noexcept(tensorlease::Tensor()));
    CALL((tensorlease::Tensor(value<tensorlease::Storage>(), value<tensorlease::DType>(), value<tensorlease::Dims>())), tensorlease::Tensor);
    CALL((tensorlease::Tensor(value<tensorlease::Storage>(), value<tensorlease::DType>(), value<tensorlease::Dims>(), value<tensorlease::Dims>())), tensorlease::Tensor);
    CALL((tensorlease::Tensor(value<tensorlease::Storage>(), value<tensorlease::DType>(), value<tensorlease::Dims>(), value<tensorlease::Dims>(), {value<std::size_t>()})), tensorlease::Tensor);
    CALL((value<const tensorlease::Tensor&>().storage()), const tensorlease::Storage &);
    static_assert(noexcept(value<const tensorlease::Tensor&>().storage()));
    CALL((value<const tensorlease::Tensor&>().dtype()), tensorlease::DType);
    static_assert(noexcept(value<const tensorlease::Tensor&>().dtype()));
    CALL((value<const tensorlease::Tensor&>().ndim()), std::size_t);
    static_assert(noexcept(value<const tensorlease::Tensor&>().ndim()));
    CALL((value<const tensorlease::Tensor&>().shape()), tensorlease::Dims);
    static_assert(noexcept(value<const tensorlease::Tensor&>().shape()));
    CALL((value<const tensorlease::Tensor&>().strides()), tensorlease::Dims);
    static_assert(noexcept(value<const tensorlease::Tensor&>().strides()));
    CALL((value<const tensorlease::Tensor&>().byte_offset()), std::size_t);
    static_assert(noexcept(value<const tensorlease::Tensor&>().byte_offset()));
    CALL((value<const tensorlease::Tensor&>().numel()), std::int64_t);
    static_assert(noexcept(value<const tensorlease::Tensor&>().numel()));
    CALL((value<const tensorlease::Tensor&>().nbytes()), std::size_t);
    static_assert(noexcept(value<const tensorlease::Tensor&>().nbytes()));
    CALL((value<const tensorlease::Tensor&>().is_contiguous()), bool);
    static_assert(noexcept(value<const tensorlease::Tensor&>().is_contiguous()));
    CALL((static_cast<bool>(value<const tensorlease::Tensor&>())), bool);
    static_assert(noexcept(static_cast<bool>(value<const tensorlease::Tensor&>())));
    CALL((value<const tensorlease::Tensor&>().data()), void *);
    CALL((value<const tensorlease::Tensor&>().slice({value<std::size_t>()}, {value<std::int64_t>()}, {value<std::int64_t>()})), tensorlease::Tensor);
    CALL((value<const tensorlease::Tensor&>().slice({value<std::size_t>()}, {value<std::int64_t>()}, {value<std::int64_t>()}, {value<std::int64_t>()})), tensorlease::Tensor);
    CALL((value<const tensorlease::Tensor&>().select({value<std::size_t>()}, {value<std::int64_t>()})), tensorlease::Tensor);
    CALL((value<const tensorlease::Tensor&>().transpose({value<std::size_t>()}, {value<std::size_t>()})), tensorlease::Tensor);
    CALL((value<const tensorlease::Tensor&>().reshape(value<tensorlease::Dims>())), tensorlease::Tensor);
    CALL((value<const tensorlease::Tensor&>().view(value<tensorlease::DType>())), tensorlease::Tensor);
  }
}
