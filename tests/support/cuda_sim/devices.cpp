// SPDX-License-Identifier: Apache-2.0
// Simulates initialisation, devices and primary contexts.
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "support/cuda_sim/memory.hpp"
#include "support/cuda_sim/streams.hpp"

namespace cuda_sim {
namespace {

// The stack has no destructor, so that calls from a thread's destructors can still use it.
thread_local std::array<CUcontext, 32> stack;
thread_local std::size_t depth = 0;

// Every hexadecimal digit of a device's UUID is its number plus one.
int device_named(std::string_view name) {
  for (int device = 0; device < std::min<std::int64_t>(driver.switches.devices, max_devices);
       ++device) {
    std::string uuid = "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
    std::replace(uuid.begin(), uuid.end(), 'x', static_cast<char>('1' + device));
    if (name == std::to_string(device) || (name.size() > 4 && uuid.starts_with(name)))
      return device;
  }
  return -1;
}

// CUDA_VISIBLE_DEVICES ends at the first entry that names no device.
void find_visible_devices() {
  const char* const chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  std::string_view rest = chosen == nullptr ? "0,1,2,3,4,5,6,7" : chosen;
  driver.visible_count = 0;
  while (!rest.empty()) {
    const std::string_view name = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), name.size() + 1));
    const int device = device_named(name);
    if (device < 0) break;
    expect(ordinal_of(device) < 0, CUDA_ERROR_INVALID_DEVICE);
    driver.visible.at(driver.visible_count++) = device;
  }
}

int attribute(CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return static_cast<int>(driver.switches.vmm);
    case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
      return static_cast<int>(driver.switches.read_only_register);
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
      return 1;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    default:
      expect(which > 0 && which < CU_DEVICE_ATTRIBUTE_MAX);
      return 0;
  }
}

int device_or_current(CUcontext context) {
  return context == nullptr ? current_device() : device_of(context);
}

void push(CUcontext context) {
  device_of(context);
  if (depth == stack.size()) diagnose("contexts are pushed and never popped");
  stack.at(depth++) = context;
}

}  // namespace

int device_of(CUdevice ordinal) {
  expect(ordinal >= 0 && ordinal < driver.visible_count, CUDA_ERROR_INVALID_DEVICE);
  return driver.visible.at(ordinal);
}

int device_of(CUcontext context) {
  for (int device = 0; device < max_devices; ++device) {
    if (context != context_of(device)) continue;
    expect(driver.contexts.at(device).retains > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    return device;
  }
  throw Refusal{CUDA_ERROR_INVALID_CONTEXT};
}

CUdevice ordinal_of(int device) {
  for (int ordinal = 0; ordinal < driver.visible_count; ++ordinal) {
    if (driver.visible.at(ordinal) == device) return ordinal;
  }
  return -1;
}

CUcontext context_of(int device) {
  return reinterpret_cast<CUcontext>(&driver.contexts.at(device));
}

int current_device() {
  expect(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
  return device_of(stack.at(depth - 1));
}

}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuInit(unsigned flags) {
  return api(Needs::nothing, [&] {
    expect(flags == 0);
    expect(!driver.forked, CUDA_ERROR_NOT_INITIALIZED);
    if (driver.initialised) return;
    find_visible_devices();
    expect(driver.visible_count > 0, CUDA_ERROR_NO_DEVICE);
    expect(::getrandom(&driver.incarnation, sizeof driver.incarnation, 0) > 0,
           CUDA_ERROR_OPERATING_SYSTEM);
    driver.pid = ::getpid();
    start_device();
    driver.initialised = true;
  });
}

CUresult cuDriverGetVersion(int* version) {
  return api(Needs::nothing,
             [&] { out(version) = static_cast<int>(driver.switches.driver_version); });
}

CUresult cuDeviceGetCount(int* count) {
  return api(Needs::init, [&] { out(count) = driver.visible_count; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return api(Needs::init, [&] { out(device) = ordinal_of(device_of(ordinal)); });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return api(Needs::init,
             [&] { std::snprintf(&out(name), size, "Simulated GPU %d", device_of(device)); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return api(Needs::init, [&] { std::memset(&out(uuid), 0x11 * (device_of(device) + 1), 16); });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return api(Needs::init, [&] {
    device_of(device);
    out(bytes) = capacity();
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return api(Needs::init, [&] {
    device_of(device);
    out(value) = attribute(which);
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return api(Needs::init, [&] {
    out(can) = device_of(device) != device_of(peer) && driver.switches.peer_access != 0 ? 1 : 0;
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return api(Needs::context, [&] {
    expect(flags == 0 && device_of(peer) != current_device());
    expect(driver.switches.peer_access != 0, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    unsigned& peers = driver.contexts.at(current_device()).peers;
    expect((peers & bit(device_of(peer))) == 0, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    peers |= bit(device_of(peer));
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return api(Needs::init, [&] {
    out(context) = context_of(device_of(device));
    ++driver.contexts.at(device_of(device)).retains;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal) {
  return api(Needs::init, [&] {
    const int device = device_of(ordinal);
    Context& context = driver.contexts.at(device);
    expect(context.retains > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--context.retains > 0) return;
    context = {};
    free_all(device);
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return api(Needs::init, [&] {
    out(flags) = 0;
    out(active) = driver.contexts.at(device_of(device)).retains > 0 ? 1 : 0;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return api(Needs::init, [&] { push(context); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return api(Needs::init, [&] {
    expect(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    --depth;
    if (context != nullptr) *context = stack.at(depth);
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return api(Needs::init, [&] {
    if (context != nullptr) device_of(context);
    if (depth > 0) --depth;
    if (context != nullptr) push(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return api(Needs::init, [&] { out(context) = depth == 0 ? nullptr : stack.at(depth - 1); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return api(Needs::init, [&] { out(device) = ordinal_of(current_device()); });
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext context) {
  return api(Needs::init, [&] { out(device) = ordinal_of(device_or_current(context)); });
}

CUresult cuCtxSynchronize() {
  return api(Needs::context, [&] { finish(*after_all(current_device())); });
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
  return api(Needs::no_fault, [&] { finish(*after_all(device_or_current(context))); });
}
