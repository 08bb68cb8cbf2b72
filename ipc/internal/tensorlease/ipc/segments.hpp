// SPDX-License-Identifier: Apache-2.0
// A message as a description and a few segments of bytes, for a transport that leaves the domain.
//
// The segments have only the bytes that the tensors reach, laid out by the layout planner's rule
// for touching views. Small runs of host memory are packed together. The description is
//
//   | size of the metadata | MessageMeta, as in proto/metadata.proto | payload |
//
// In the metadata, a tensor's storage is the index of its segment. A tensor without elements has
// the index after the last segment.
#pragma once

#include "tensorlease/domain.hpp"

namespace tensorlease::detail {

struct SegmentedMessage {
  std::string description;
  /// Each segment is a row of uint8, on the host or on a GPU.
  std::vector<Tensor> segments;
};

/// A function that makes a row-major copy of a GPU tensor, which fills a new storage on that GPU.
using DeviceCopy = Tensor (*)(const Domain&, const Tensor&);

/// Splits a message. Packs and compacted views are allocated in `domain`.
TENSORLEASE_API SegmentedMessage split_message(const Message& message, const Domain& domain,
                                               DeviceCopy copy_on_device);

/// Returns a message that views `segments`, which are in `domain` and are copies of the segments
/// that `split_message` returned. Throws `InvalidArgument` if the description is malformed.
TENSORLEASE_API Message assemble_message(std::string_view description,
                                         std::span<const Tensor> segments, const Domain& domain);

}  // namespace tensorlease::detail
