// SPDX-License-Identifier: Apache-2.0
// The table of registered device backends.
#include "tensorlease/core/device_backend.hpp"

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

static constinit std::array<const DeviceBackend*, max_device_types> backends{};

void register_device_backend(DeviceType type, const DeviceBackend& backend) noexcept {
  backends.at(type) = &backend;
}

bool has_device_backend(DeviceType type) noexcept {
  return type < backends.size() && backends[type] != nullptr;
}

const DeviceBackend& device_backend(DeviceType type) {
  if (has_device_backend(type)) return *backends[type];
  throw DeviceError(cat("cannot use a tensor of DLPack device type ", std::uint32_t{type},
                        ": this build of tensorlease has no backend for that type"));
}

}  // namespace tensorlease::detail
