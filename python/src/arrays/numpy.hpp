// SPDX-License-Identifier: Apache-2.0
// Reading and making numpy arrays of any dtype, through the binary interface of numpy 1 and 2.
#pragma once

#include "arrays/arrays.hpp"
#include "tensorlease/ipc/private_block.hpp"

namespace tensorlease::python {

/// Returns numpy's table of C functions, and imports numpy if that is needed.
void** numpy_function_table();

/// Returns the elements of an `ndarray`, not of a subclass. Returns nothing if they hold pointers.
std::optional<PlainArray> ndarray_elements(nb::handle array);

/// Returns the dtype that numpy has under that number, if tensors have that dtype too. Numpy's
/// numbers for the dtypes of ml_dtypes differ between processes, so those have numbers of ours.
std::optional<DType> dtype_of_type_number(std::uint8_t type_number) noexcept;

/// Returns our type number for a dtype that numpy has only through ml_dtypes.
std::optional<std::uint8_t> ml_type_number_of(DType dtype) noexcept;

/// Makes an `ndarray` with the dtype `type_number` over a host tensor. The array keeps `base`,
/// which must hold the tensor's storage.
nb::object make_ndarray(const Tensor& tensor, std::uint8_t type_number, nb::handle base,
                        bool read_only);

/// Returns whether `copy_ndarray` makes exactly the array that pickling `source` would make.
bool can_imitate_pickle(const PlainArray& source) noexcept;

/// Makes a private `ndarray` from the bytes of its elements, with the dtype, the flags and the kind
/// of base that unpickling gives it.
nb::object copy_ndarray(std::string_view bytes, std::uint8_t type_number, Dims shape, Order order);

/// Makes the same array over `bytes` in `storage`, with no copy. Returns null if
/// `own_as_private_block` does.
nb::object adopt_ndarray(const Storage& storage, std::string_view bytes, std::uint8_t type_number,
                         Dims shape, Order order);

/// If `array` is the `ndarray` that owns `block`, makes it a view of the block. Numpy never
/// overwrites a view unasked.
void disown_block(nb::handle array, detail::PrivateBlock& block);

/// Views `bytes`, laid out as `PlainArray::is_bytes` describes, as an array of `dtype`.
nb::object ndarray_from_bytes(nb::handle bytes, nb::handle dtype);

}  // namespace tensorlease::python
