// SPDX-License-Identifier: Apache-2.0
// The names of dtypes.
#include "tensorlease/dtype.hpp"

#include "tensorlease/core/shape.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease {

using namespace detail;

std::string to_string(DType dtype) {
  const auto code = static_cast<std::size_t>(dtype.code);
  if (!is_valid(dtype)) {
    return cat("(code ", code, ", ", dtype.bits, " bits, ", dtype.lanes, " lanes)");
  }
  std::string name(dtype_families[code].name);
  if (dtype_families[code].fixed_bits == 0) name += std::to_string(dtype.bits);
  return dtype.lanes == 1 ? name : cat(name, "_x", dtype.lanes);
}

}  // namespace tensorlease
