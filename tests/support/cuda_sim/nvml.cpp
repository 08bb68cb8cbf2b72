// SPDX-License-Identifier: Apache-2.0
// Simulates the few calls of NVML that count and describe devices. Like the real calls, they ignore
// CUDA_VISIBLE_DEVICES and leave CUDA uninitialised.
#include <algorithm>
#include <cstdio>
#include <string>

#include "support/cuda_sim/driver.hpp"

namespace {

constexpr int nvml_not_supported = 3;
constexpr int nvml_not_found = 6;

// These are the leading fields of nvmlGpuFabricInfoV_t.
struct FabricInfo {
  unsigned version;
  std::array<unsigned char, 16> cluster;
  int status;
  unsigned clique;
  unsigned char state;
};

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming): NVML's names
extern "C" {

int nvmlInit() { return 0; }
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

// The stand-in for libcudart puts each device on the bus that has its number plus one.
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** device) {
  unsigned bus = 0;
  if (std::sscanf(id, "%*x:%x", &bus) != 1 || bus - 1 >= cuda_sim::max_devices)
    return nvml_not_found;
  return nvmlDeviceGetHandleByIndex_v2(bus - 1, device);
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  const std::lock_guard lock(cuda_sim::driver.mutex);
  *version = static_cast<int>(cuda_sim::driver.switches.driver_version);
  return 0;
}

// A device on an NVSwitch has joined its fabric, whether or not fabric handles are permitted.
int nvmlDeviceGetGpuFabricInfoV(void* /*device*/, void* info) {
  constexpr unsigned char completed = 3;
  auto& fields = *static_cast<FabricInfo*>(info);
  fields = {fields.version, {}, 0, 0, completed};
  return 0;
}

// A container sees no processes.
int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned* count, void* /*processes*/) {
  *count = 0;
  return 0;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void* /*device*/, unsigned /*link*/, void* /*type*/) {
  return nvml_not_supported;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void* /*device*/, unsigned /*link*/, void* /*info*/) {
  return nvml_not_supported;
}
}
// NOLINTEND(readability-identifier-naming)
#pragma GCC visibility pop
