// SPDX-License-Identifier: Apache-2.0
// Reading and making the arrays of Python's libraries. Each section names the file that defines it.
#pragma once

#include <dlpack/dlpack.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <utility>

#include "objects.hpp"
#include "tensorlease/core/layout_planner.hpp"
#include "tensorlease/core/shape.hpp"
#include "tensorlease/dlpack.hpp"

namespace tensorlease::python {

/// The contents of a `tensorlease.Tensor`.
struct PyTensor {
  explicit PyTensor(Tensor tensor, bool is_read_only = false)
      : lent(std::move(tensor)), read_only(is_read_only) {}
  [[nodiscard]] const Tensor& tensor() const noexcept { return lent.tensor(); }

  detail::LentTensor lent;
  bool read_only;
};

/// The library whose array type a call takes or returns. `_arrays.py` has the same numbers.
enum class Library : std::uint8_t { tensorlease, torch, numpy };

using detail::DimList;
using detail::dims;

/// Says where the elements of an array are. It owns nothing, so the array must outlive it.
// NOLINTNEXTLINE(bugprone-exception-escape): moving a DimList never allocates
struct Elements {
  std::byte* data = nullptr;
  DType dtype;
  DimList shape;
  DimList strides;
  bool read_only = false;
  std::optional<int> device = std::nullopt;
  cuda::Stream stream = nullptr;  ///< The elements are ready on this stream.

  [[nodiscard]] bool empty() const noexcept { return std::ranges::find(shape, 0) != shape.end(); }
  [[nodiscard]] bool is_row_major() const noexcept {
    return detail::is_row_major(dims(shape), dims(strides));
  }
  /// Returns the number of bytes from the lowest element to the end of the highest.
  [[nodiscard]] std::int64_t span() const noexcept {
    std::int64_t count = 1;
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      count += (shape[dim] - 1) * std::abs(strides[dim]);
    }
    return count * dtype.element_bits() / 8;
  }
  [[nodiscard]] detail::ForeignView view() const noexcept {
    return {data, dtype, dims(shape), dims(strides), device, stream, kDLCUDA};
  }
  friend bool operator==(const Elements&, const Elements&) = default;
};

/// The order of a contiguous array's elements. An array that has both is row-major.
enum class Order : std::uint8_t { neither, row_major, column_major };

/// The elements of a plain array, with what is needed to rebuild the dtype of a numpy array.
// NOLINTNEXTLINE(bugprone-exception-escape): moving a DimList never allocates
struct PlainArray {
  Elements elements;
  /// For a numpy array, this is the number of the dtype of `elements`, as numpy.hpp defines it.
  std::uint8_t type_number = 0;
  /// This is true if no tensor has a numpy array's dtype or strides. `elements` are then the
  /// array's bytes, with one more dimension for the bytes of each item.
  bool is_bytes = false;
  /// This is set for a numpy array only.
  Order order = Order::neither;
};

// arrays.cpp: the arrays of any library.

/// Returns whether `object` is a torch tensor of any class. If the program has imported torch, this
/// loads the support for it.
bool is_any_torch_tensor(nb::handle object);

/// Returns the contents of a `tensorlease.Tensor`. Raises `TypeError` if only `__new__` made it.
const PyTensor& as_py_tensor(nb::handle tensor);

/// Returns the library whose array type `object` has exactly, so nothing for a subclass.
std::optional<Library> library_of(nb::handle object);

/// Returns the elements of a plain array, which is one that its dtype, shape and strides describe
/// in full. Returns nothing for a sparse or conjugated array, or one that needs gradients.
std::optional<PlainArray> plain_elements(nb::handle array, Library library);

/// Returns the elements of any host or CUDA array that offers DLPack or the buffer protocol, and
/// the object that keeps those elements valid.
std::pair<Elements, nb::object> foreign_elements(nb::handle array);

/// Returns a tensor over the elements of `array`, or a null tensor if they are private. Elements
/// that were allocated under `Domain.allocating` are shared from this call on.
Tensor find_shared(nb::handle array, const Elements& elements);

/// Returns an object that keeps the elements of an array valid, even if another thread points the
/// array at other memory.
nb::object owner_of_elements(nb::handle array);

/// Makes an array of `library` over `tensor`, and imports the library if that is needed. A torch
/// tensor ignores `read_only`, because torch has no such flag.
nb::object make_array(Tensor tensor, Library library, bool read_only = false);

/// If the program has imported torch, fits torch's allocator and captures to this library's use of
/// the GPU, and returns true. Call this before such a use, for any library's array.
bool share_the_gpu_with_torch();

/// Returns the stream on which a library's arrays are used: torch's current one, else the default.
cuda::Stream stream_of(Library library, int device);

/// Returns the size of a contiguous array of this shape, which may be too large for an integer.
double bytes_of_elements(const DimList& shape, DType dtype) noexcept;

/// Returns whether allocating or copying an array of this size is worth giving up the GIL for.
bool should_release_gil(const DimList& shape, DType dtype) noexcept;

// torch.cpp: torch tensors. The first call of any of these functions loads the support for torch.

/// The offset of a tensor in its torch storage, and the size of that storage, both in bytes.
struct TorchStorage {
  std::int64_t offset;
  std::int64_t size;
};

nb::handle torch_tensor_type();
std::optional<Elements> plain_torch_elements(nb::handle tensor);
TorchStorage torch_storage_of(nb::handle tensor, const Elements& elements);
nb::object make_torch_tensor(Tensor tensor);
/// Returns the address of the `StorageImpl` of a tensor that has a storage.
const void* storage_implementation_of(nb::handle tensor);

// from_numpy.cpp: torch tensors over numpy arrays.

/// Returns the array from which `torch.from_numpy` made a live `StorageImpl`, or else None.
nb::object ndarray_under(const void* storage_implementation);

// dtypes.cpp: dtypes as Python names them.

/// A dtype argument, with the library whose arrays it asks for.
struct DTypeArgument {
  DType dtype;
  Library library;
};

/// Parses a torch dtype, a numpy dtype or a name such as "float32".
DTypeArgument parse_dtype(nb::handle dtype);

/// Returns whether Python code can ask for this dtype by name.
bool is_named(DType dtype) noexcept;

/// These two convert between a dtype and its format in the buffer protocol. They return null or
/// nothing if there is no counterpart.
const char* buffer_format_of(DType dtype) noexcept;
std::optional<DType> dtype_of_buffer_format(std::string_view format) noexcept;

// buffer.cpp: the buffer protocol.

/// Returns the elements of a buffer, or nothing if no tensor has its format or strides.
std::optional<Elements> elements_of(const Py_buffer& view);

/// These are the buffer slots of `tensorlease.Tensor`.
int get_buffer(PyObject* self, Py_buffer* view, int flags) noexcept;
void release_buffer(PyObject* self, Py_buffer* view) noexcept;

}  // namespace tensorlease::python
