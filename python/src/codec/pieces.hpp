// SPDX-License-Identifier: Apache-2.0
// A message as a description and a few runs of bytes, for a transport that leaves the domain.
//
// Only the bytes that the tensors reach are in the pieces. Views that overlap or touch lie in one
// piece as they lay in their storage. A view that is mostly gaps, and lies within no other, is
// copied without them. Small runs of host memory are packed together.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tensorlease/domain.hpp"

namespace tensorlease::python {

struct Pieces {
  /// The payload, and each tensor's name, type and place in a piece.
  std::string description;
  /// Each is a row of uint8, on the host or on a GPU.
  std::vector<Tensor> runs;
};

/// What has to be copied is copied within `domain`.
Pieces split(const Message& message, const Domain& domain);

/// The message over `runs`, which are in `domain` and have the bytes of those that `split` gave.
Message assemble(std::string_view description, const std::vector<Tensor>& runs,
                 const Domain& domain);

}  // namespace tensorlease::python
