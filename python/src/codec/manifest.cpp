// SPDX-License-Identifier: Apache-2.0
// Reading a manifest, which makes Python arrays over a message's tensors.
#include "codec/manifest.hpp"

#include "arrays/numpy.hpp"
#include "codec/canonical_storages.hpp"
#include "tensorlease/core/shape.hpp"

namespace tensorlease::python::manifest {

namespace {

const Tensor& read_tensor(const Message& message, Reader& in) {
  return message.begin()[static_cast<std::ptrdiff_t>(in.get_index(message.size()))].tensor;
}

Tensor read_view(const Tensor& row, DType dtype, Reader& in) {
  const std::size_t offset = in.get_index(row.nbytes() + 1);
  DimList shape;
  DimList strides;
  for (std::size_t left = in.get_index(Tensor::max_ndim + 1); left > 0; --left) {
    shape.push_back(in.get_signed());
    strides.push_back(in.get_signed());
  }
  return {row.storage(), dtype, dims(shape), dims(strides), row.byte_offset() + offset};
}

// Makes numpy arrays. Consecutive arrays on one storage share their base object, because a base
// takes more memory than a small array.
class NdarrayReader {
 public:
  nb::object read(const Message& message, Reader& in, std::uint8_t flags, bool read_only) {
    const bool is_within = (flags & is_within_tensor) != 0;
    const Tensor& tensor = is_within ? read_byte_row(message, in) : read_tensor(message, in);
    const auto type_number = in.get<std::uint8_t>();
    const std::optional<DType> dtype = dtype_of_type_number(type_number);
    if (!dtype || tensor.storage().on_device() || (!is_within && *dtype != tensor.dtype())) {
      fail_malformed();
    }
    const nb::handle base = base_for(tensor.storage(), read_only);
    if (!is_within) return make_ndarray(tensor, type_number, base, read_only);
    return make_ndarray(read_view(tensor, *dtype, in), type_number, base, read_only);
  }

 private:
  nb::handle base_for(const Storage& storage, bool read_only) {
    if (base_.is_valid()) {
      const PyTensor& last = as_py_tensor(base_);
      if (last.tensor().storage() == storage && last.read_only == read_only) return base_;
    }
    const auto size = static_cast<std::int64_t>(storage.size());
    base_ = make_array({storage, uint8, {size}}, Library::tensorlease, read_only);
    return base_;
  }

  nb::object base_;
};

nb::object read_value(const Tensor& row, Reader& in, Order order) {
  const auto type_number = in.get<std::uint8_t>();
  const std::optional<DType> dtype = dtype_of_type_number(type_number);
  const std::size_t offset = in.get_index(row.nbytes());
  if (!dtype) fail_malformed();
  const std::size_t room = row.nbytes() - offset;
  std::size_t size = dtype->bits / 8;
  DimList shape;
  for (std::size_t left = in.get_index(Tensor::max_ndim + 1); left > 0; --left) {
    const std::size_t extent = in.get_index(room / size + 1);
    if (extent == 0) fail_malformed();
    shape.push_back(static_cast<std::int64_t>(extent));
    size *= extent;
  }
  if (size > room) fail_malformed();
  const std::string_view bytes(static_cast<const char*>(row.data()) + offset, size);
  // Only queues carry values, and a large value has a storage to itself.
  nb::object array = adopt_ndarray(row.storage(), bytes, type_number, dims(shape), order);
  return array.is_valid() ? array : copy_ndarray(bytes, type_number, dims(shape), order);
}

nb::object read_on_torch_storage(const Tensor& tensor, Reader& in) {
  const std::size_t offset = in.get_index(tensor.byte_offset() + 1);
  const std::size_t size = in.get_index(tensor.storage().size() - offset + 1);
  // The view must lie within the torch storage, at a whole number of elements from its start.
  const auto first = static_cast<std::int64_t>(tensor.byte_offset() - offset);
  const std::int64_t end =
      first + detail::reach_of(tensor.shape(), tensor.strides(), tensor.dtype()).end;
  if (first * 8 % tensor.dtype().element_bits() != 0 || std::cmp_greater(end, size))
    fail_malformed();
  return make_on_canonical_storage(tensor, offset, size);
}

}  // namespace

const Tensor& read_byte_row(const Message& message, Reader& in) {
  const Tensor& row = read_tensor(message, in);
  if (row.dtype() != uint8 || row.ndim() != 1 || !row.is_contiguous() ||
      row.storage().on_device()) {
    fail_malformed();
  }
  return row;
}

std::vector<nb::object> read_arrays(const Message& message, Reader& in, Writability writability) {
  std::vector<nb::object> arrays;
  arrays.reserve(message.size());
  NdarrayReader ndarrays;
  while (!in.rest.empty()) {
    const auto flags = in.get<std::uint8_t>();
    const auto library = static_cast<Library>(flags & library_mask);
    const bool read_only = writability == Writability::read_only || (flags & is_read_only) != 0;
    const int place = flags & ~(library_mask | is_read_only);
    if (library == Library::numpy && (place == 0 || place == is_within_tensor)) {
      arrays.push_back(ndarrays.read(message, in, flags, read_only));
    } else if (library == Library::numpy && (place & ~is_column_major) == is_value) {
      const Order order = place == is_value ? Order::row_major : Order::column_major;
      arrays.push_back(read_value(read_byte_row(message, in), in, order));
    } else if (library == Library::torch && place == is_value) {
      const Tensor& tensor = read_tensor(message, in);
      if (tensor.nbytes() != 0) fail_malformed();
      arrays.push_back(callbacks::copy_empty_tensor(make_array(tensor, Library::torch)));
    } else if (library == Library::torch && place == has_torch_storage) {
      arrays.push_back(read_on_torch_storage(read_tensor(message, in), in));
    } else if (library < Library::numpy && place == 0) {
      arrays.push_back(make_array(read_tensor(message, in), library, read_only));
    } else {
      fail_malformed();
    }
  }
  return arrays;
}

}  // namespace tensorlease::python::manifest
