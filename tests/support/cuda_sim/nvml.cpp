// SPDX-License-Identifier: Apache-2.0
// Simulates the few calls of NVML that count devices. Like the real calls, they ignore
// CUDA_VISIBLE_DEVICES and leave CUDA uninitialised.
#include <algorithm>
#include <string>

#include "support/cuda_sim/driver.hpp"

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming): NVML's names
extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  const std::lock_guard lock(cuda_sim::driver.mutex);
  *count = static_cast<unsigned>(cuda_sim::driver.switches.devices);
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) {
  *device = &cuda_sim::driver.contexts.at(index);
  return 0;
}

int nvmlDeviceGetUUID(void* device, char* text, unsigned size) {
  const auto index = static_cast<cuda_sim::Context*>(device) - cuda_sim::driver.contexts.data();
  std::string uuid = "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
  std::replace(uuid.begin(), uuid.end(), 'x', static_cast<char>('1' + index));
  text[uuid.copy(text, size - 1)] = '\0';
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
#pragma GCC visibility pop
