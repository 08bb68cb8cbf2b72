// SPDX-License-Identifier: Apache-2.0
// Reading and making numpy arrays of any dtype, through the binary interface of numpy 1 and 2.
#pragma once

#include <cstdint>
#include <optional>

#include "arrays/arrays.hpp"

namespace tensorlease::python {

// NOLINTNEXTLINE(bugprone-exception-escape): moving a DimList never allocates
struct NdarrayElements {
  Elements elements;
  /// Numpy's number for the dtype of `elements`.
  std::uint8_t type_number = 0;
  /// Whether no tensor has the array's dtype or strides. Then `elements` are its bytes, with one
  /// more dimension for those of each item.
  bool is_bytes = false;
};

/// The elements of an `ndarray` that is no subclass. Nothing if they refer to other memory.
std::optional<NdarrayElements> ndarray_elements(nb::handle array);

/// The dtype that numpy has under that number, if tensors have it too.
std::optional<DType> dtype_of_type_number(std::uint8_t type_number) noexcept;

/// An `ndarray` over a host tensor, whose dtype is that of `type_number`. It keeps `base`, which
/// must hold the tensor's storage.
nb::object make_ndarray(const Tensor& tensor, std::uint8_t type_number, nb::handle base,
                        bool read_only);

/// The array of `dtype` whose bytes are `bytes`, as `NdarrayElements::is_bytes` describes them.
nb::object ndarray_from_bytes(nb::handle bytes, nb::handle dtype);

}  // namespace tensorlease::python
