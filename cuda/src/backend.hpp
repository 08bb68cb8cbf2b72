// SPDX-License-Identifier: Apache-2.0
// The one operation of CUDA's `DeviceBackend` that the public calls do not offer.
#pragma once

#include "tensorlease/core/device_backend.hpp"

namespace tensorlease::detail {

/// Implements `DeviceBackend::data`. It is defined in cuda.cpp, or without CUDA in off.cpp.
std::byte* cuda_data(LocalHold& local);

}  // namespace tensorlease::detail
