// SPDX-License-Identifier: Apache-2.0
// This file has the helpers that make and read the tensors of the host suite.
#pragma once

#include <cstdint>

#include "tensorlease/domain.hpp"

// A stamp is a number in a tensor's first 8 bytes: it makes both ends touch the memory, and shows
// that the right message arrived.
namespace bench {

inline constexpr std::int64_t kib = 1024;
inline constexpr std::int64_t mib = kib * kib;
inline constexpr std::int64_t gib = kib * mib;

inline constexpr const char* tensor_name = "data";

inline tensorlease::Tensor stamped(const tensorlease::Domain& domain, std::int64_t bytes,
                                   std::int64_t stamp) {
  auto tensor = domain.empty({bytes}, tensorlease::uint8);
  *static_cast<std::int64_t*>(tensor.data()) = stamp;
  return tensor;
}

inline std::int64_t stamp_of(const tensorlease::Tensor& tensor) {
  return *static_cast<const std::int64_t*>(tensor.data());
}

/// Returns the next message, or throws if the queue has ended.
inline tensorlease::Message next_message(const tensorlease::Queue& queue) {
  return queue.receive().value();
}

}  // namespace bench
