// SPDX-License-Identifier: Apache-2.0
// The construction of tensors, and their views.
#include "tensorlease/tensor.hpp"

#include <numeric>

#include "tensorlease/core/shape.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease {

using namespace detail;

namespace {

std::vector<std::int64_t> to_vector(Dims dims) { return {dims.begin(), dims.end()}; }

std::int64_t product(Dims sizes) noexcept {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
}

void check_dim(const Tensor& tensor, std::size_t dim, const char* operation) {
  if (dim >= tensor.ndim()) {
    throw InvalidArgument(cat("cannot ", operation, " dimension ", dim, " of a tensor of shape ",
                              format_dims(tensor.shape())));
  }
}

// Returns the byte offset of `index` in dimension `dim`. The index must exist unless the view is
// empty.
std::size_t offset_at(const Tensor& tensor, std::size_t dim, std::int64_t index, bool empty) {
  if (empty || tensor.numel() == 0) return tensor.byte_offset();
  const std::int64_t bits = index * tensor.strides()[dim] * tensor.dtype().element_bits();
  if (bits % 8 != 0) {
    throw InvalidArgument(cat("index ", index, " of dimension ", dim, " of a ",
                              to_string(tensor.dtype()), " tensor does not start on a byte"));
  }
  return tensor.byte_offset() + bits / 8;
}

void check_contiguous(const Tensor& tensor, const char* operation) {
  if (!tensor.is_contiguous()) {
    throw InvalidArgument(cat(
        "cannot ", operation, " a tensor of shape ", format_dims(tensor.shape()), " and strides ",
        format_dims(tensor.strides()), ": it is not contiguous; copy it first"));
  }
}

}  // namespace

Tensor::Tensor(Storage storage, DType dtype, Dims shape, Dims strides, std::size_t byte_offset)
    : storage_(std::move(storage)),
      dtype_(dtype),
      ndim_(static_cast<std::uint32_t>(shape.size())),
      byte_offset_(byte_offset) {
  if (!storage_) throw InvalidArgument("cannot view a null storage");
  check_view(storage_.size(), dtype, shape, strides, byte_offset);

  if (ndim_ > inline_ndim) spilled_dims_.resize(2 * shape.size());
  std::int64_t* stored = ndim_ > inline_ndim ? spilled_dims_.data() : inline_dims_.data();
  std::int64_t row_major = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    stored[dim] = shape[dim];
    stored[shape.size() + dim] = strides.empty() ? row_major : strides[dim];
    row_major *= std::max<std::int64_t>(shape[dim], 1);
  }
}

std::int64_t Tensor::numel() const noexcept { return storage_ ? product(shape()) : 0; }

std::size_t Tensor::nbytes() const noexcept { return (numel() * dtype_.element_bits() + 7) / 8; }

bool Tensor::is_contiguous() const noexcept { return is_row_major(shape(), strides()); }

Tensor Tensor::slice(std::size_t dim, std::int64_t start, std::int64_t stop,
                     std::int64_t step) const {
  check_dim(*this, dim, "slice");
  if (start < 0 || start > stop || stop > shape()[dim] || step < 1) {
    throw InvalidArgument(cat("cannot slice ", start, ":", stop, ":", step, " from dimension ", dim,
                              " of a tensor of shape ", format_dims(shape())));
  }
  auto sizes = to_vector(shape());
  auto steps = to_vector(strides());
  sizes[dim] = start == stop ? 0 : (stop - start - 1) / step + 1;
  if (sizes[dim] > 1) steps[dim] *= step;
  return {storage_, dtype_, sizes, steps, offset_at(*this, dim, start, start == stop)};
}

Tensor Tensor::select(std::size_t dim, std::int64_t index) const {
  check_dim(*this, dim, "select from");
  if (index < 0 || index >= shape()[dim]) {
    throw InvalidArgument(cat("cannot select index ", index, " from dimension ", dim,
                              " of a tensor of shape ", format_dims(shape())));
  }
  auto sizes = to_vector(shape());
  auto steps = to_vector(strides());
  sizes.erase(sizes.begin() + static_cast<std::ptrdiff_t>(dim));
  steps.erase(steps.begin() + static_cast<std::ptrdiff_t>(dim));
  return {storage_, dtype_, sizes, steps, offset_at(*this, dim, index, false)};
}

Tensor Tensor::transpose(std::size_t dim0, std::size_t dim1) const {
  check_dim(*this, std::max(dim0, dim1), "transpose");
  auto sizes = to_vector(shape());
  auto steps = to_vector(strides());
  std::swap(sizes[dim0], sizes[dim1]);
  std::swap(steps[dim0], steps[dim1]);
  return {storage_, dtype_, sizes, steps, byte_offset_};
}

Tensor Tensor::reshape(Dims shape) const {
  check_contiguous(*this, "reshape");
  contiguous_bytes(shape, dtype_);
  if (const std::int64_t count = product(shape); count != numel()) {
    throw InvalidArgument(cat("cannot reshape ", format_dims(this->shape()), " (", numel(),
                              " elements) to ", format_dims(shape), " (", count, " elements)"));
  }
  return {storage_, dtype_, shape, {}, byte_offset_};
}

Tensor Tensor::view(DType dtype) const {
  // The constructor throws for an invalid dtype.
  if (dtype.element_bits() == dtype_.element_bits() || !is_valid(dtype)) {
    return {storage_, dtype, shape(), strides(), byte_offset_};
  }
  check_contiguous(*this, "change the element size of");
  auto sizes = to_vector(shape());
  if (sizes.empty() || sizes.back() * dtype_.element_bits() % dtype.element_bits() != 0) {
    throw InvalidArgument(cat("cannot view a ", to_string(dtype_), " tensor of shape ",
                              format_dims(shape()), " as ", to_string(dtype),
                              ": its last dimension is not a whole number of those"));
  }
  sizes.back() = sizes.back() * dtype_.element_bits() / dtype.element_bits();
  return {storage_, dtype, sizes, {}, byte_offset_};
}

void Tensor::throw_wrong_type(DType asked) const {
  if (!storage_) throw InvalidArgument(cat("cannot read a null tensor as ", to_string(asked)));
  throw InvalidArgument(cat("cannot read a ", to_string(dtype_), " tensor as ", to_string(asked)));
}

}  // namespace tensorlease
