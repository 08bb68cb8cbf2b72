// SPDX-License-Identifier: Apache-2.0
// This file has the interface of a fuzz target, and the checks that the targets share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "tensorlease/tensor.hpp"

namespace tensorlease::fuzz {

// Each target defines these two functions.
void test_one(std::string_view input);
/// Returns valid inputs for the search to start from.
std::vector<std::string> seeds();

inline void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "violated: %s\n", what);
  std::abort();
}

/// Checks, in arithmetic that cannot overflow, that every element lies within the storage.
inline void require_within_storage(const Tensor& tensor) {
  if (tensor.numel() == 0) return;
  __extension__ using Wide = __int128;
  const Wide bits = tensor.dtype().element_bits();
  Wide first = Wide{8} * tensor.byte_offset();
  Wide last = first + bits;
  for (std::size_t dim = 0; dim < tensor.ndim(); ++dim) {
    require(tensor.shape()[dim] > 0, "a tensor with elements has positive sizes");
    const Wide reach = Wide{tensor.strides()[dim]} * (tensor.shape()[dim] - 1) * bits;
    (reach < 0 ? first : last) += reach;
  }
  require(first >= 0 && last <= Wide{8} * tensor.storage().size(), "a view is within its storage");
}

}  // namespace tensorlease::fuzz
