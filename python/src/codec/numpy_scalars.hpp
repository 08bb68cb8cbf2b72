// SPDX-License-Identifier: Apache-2.0
// Writing and reading numpy's booleans and numbers. A scalar is one byte for its type, and then the
// bytes of its value.
#pragma once

#include <cstdint>
#include <optional>

#include "codec/payload_io.hpp"
#include "objects.hpp"

namespace tensorlease::python {

/// Returns the code of exactly that scalar type, or nothing for any other class.
std::optional<std::uint8_t> numpy_scalar_code(nb::handle type);

/// Appends a scalar whose type has that `code`.
void write_numpy_scalar(nb::handle scalar, std::uint8_t code, Writer& out);

/// Makes the scalar that unpickling would make, and imports numpy if that is needed.
nb::object read_numpy_scalar(Reader& in);

}  // namespace tensorlease::python
