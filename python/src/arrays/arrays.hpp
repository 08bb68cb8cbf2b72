// SPDX-License-Identifier: Apache-2.0
// Looking into, and making, the arrays of Python's libraries.
#pragma once

#include <boost/container/small_vector.hpp>
#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "callbacks.hpp"
#include "tensorlease/dlpack.hpp"

namespace tensorlease::python {

/// `tensorlease.Tensor`.
struct PyTensor {
  explicit PyTensor(Tensor tensor, bool is_read_only = false)
      : loan(std::move(tensor)), read_only(is_read_only) {}
  [[nodiscard]] const Tensor& tensor() const noexcept { return loan.tensor(); }

  detail::LentTensor loan;
  bool read_only;
};

/// The contents of a `tensorlease.Tensor`. Raises `TypeError` for one that `__new__` alone made.
const PyTensor& own_tensor(nb::handle tensor);

enum class Library : std::uint8_t { tensorlease, torch, numpy };

using DimList = boost::container::small_vector<std::int64_t, 6>;

inline Dims dims(const DimList& list) noexcept { return {list.data(), list.size()}; }

/// The elements of an array, which must outlive this.
// NOLINTNEXTLINE(bugprone-exception-escape): moving a DimList never allocates
struct Elements {
  std::byte* data = nullptr;
  DType dtype;
  DimList shape;
  DimList strides;
  bool read_only = false;
  std::optional<int> device = std::nullopt;
  cuda::Stream stream = nullptr;  ///< on which the elements are ready

  [[nodiscard]] bool empty() const noexcept;
  [[nodiscard]] detail::ForeignView view() const noexcept {
    return {data, dtype, dims(shape), dims(strides), device, stream};
  }
  friend bool operator==(const Elements&, const Elements&) = default;
};

/// Whose array `object` is. Subclasses are nobody's.
std::optional<Library> library_of(nb::handle object);

/// The elements of a library's array, if it is nothing more than a dtype, a
/// shape and strides: not sparse, conjugated or in need of gradients, for instance.
std::optional<Elements> plain_elements(nb::handle array, Library library);

/// The elements of any host or CUDA array with DLPack or the buffer protocol, and what keeps them
/// valid.
std::pair<Elements, nb::object> foreign_elements(nb::handle array);

/// What keeps an array's elements valid even if another thread points the array at other memory.
nb::object owner_of_elements(nb::handle array);

/// An array of `library` over `tensor`, which it imports if need be. Torch has no read-only arrays.
nb::object make_array(Tensor tensor, Library library, bool read_only = false);

/// A DLPack capsule, versioned if there are `flags`.
nb::object make_capsule(Tensor tensor, std::optional<std::uint64_t> flags, cuda::Stream stream);

/// The stream on which a library's arrays are used: torch's current one, else the default.
cuda::Stream stream_of(Library library, int device);

/// Whether allocating or copying that many elements is worth giving up the GIL for.
bool takes_long(const DimList& shape, DType dtype) noexcept;

/// A DLPack capsule of a host tensor at a page-locked address. Its hold outlasts the work that this
/// process has queued on `devices` when the capsule's consumer lets go.
nb::object make_pinned_capsule(Tensor tensor, const std::vector<int>& devices);

/// The dtype of that name, or of a torch or numpy dtype; and whose it is.
std::pair<DType, Library> parse_dtype(nb::handle dtype);

/// The buffer protocol of `PyTensor`.
int get_buffer(PyObject* self, Py_buffer* view, int flags) noexcept;
void release_buffer(PyObject* self, Py_buffer* view) noexcept;

/// Takes a new reference from the C API, or throws its error.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object make_bytes(std::string_view bytes) {
  return checked(PyBytes_FromStringAndSize(bytes.data(), static_cast<Py_ssize_t>(bytes.size())));
}

/// The bytes of a `str`, which it owns. Nothing if it has a lone surrogate.
std::optional<std::string_view> utf8(nb::handle text);

/// The name of an object's type, and its `repr`, for the text of an error.
std::string kind_of(nb::handle object);
std::string repr_of(nb::handle object);

/// Names are any bytes. Those that are not UTF-8 are escaped as in file names.
inline nb::object decode_name(std::string_view name) {
  return checked(
      PyUnicode_DecodeUTF8(name.data(), static_cast<Py_ssize_t>(name.size()), "surrogateescape"));
}

}  // namespace tensorlease::python
