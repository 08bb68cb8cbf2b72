// SPDX-License-Identifier: Apache-2.0
// The operations of CUDA's `DeviceBackend` that the public calls do not offer.
#pragma once

#include "tensorlease/core/device_backend.hpp"

namespace tensorlease::detail {

// These implement `DeviceBackend::data`, `is_lost` and `unpin_idle`. They are defined in cuda.cpp,
// or without CUDA in off.cpp.
std::byte* cuda_data(LocalHold& local);
bool cuda_is_lost(const LocalHold& local) noexcept;
void cuda_unpin_idle(Member& member);

}  // namespace tensorlease::detail
