// SPDX-License-Identifier: Apache-2.0
// Loads and initialises the driver, and makes contexts current when they are first needed.
#include "support/cudart_sim/runtime.hpp"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <mutex>

namespace cudart_sim {
namespace {

constexpr auto insufficient_driver = static_cast<CUresult>(35);

void* open_simulated_driver() {
  void* const driver = ::dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == nullptr || ::dlsym(driver, "cuda_sim_set") == nullptr) {
    throw Failure{insufficient_driver};
  }
  return driver;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  DRIVER(cuCtxGetCurrent, &context);
  return context;
}

int runtime_version() {
  return ::dlopen("libcudart.so.12", RTLD_NOW | RTLD_NOLOAD) != nullptr ? 12040 : 13000;
}

}  // namespace

void* driver_symbol(const char* name) {
  static void* const driver = open_simulated_driver();
  void* const function = ::dlsym(driver, name);
  if (function == nullptr) throw Failure{insufficient_driver};
  return function;
}

// A forked child inherits the flag, and the driver then refuses each of its calls.
void initialise() {
  static std::atomic<bool> is_initialised;
  if (is_initialised) return;
  DRIVER(cuInit, 0);
  is_initialised = true;
}

int current_device() {
  CUdevice device = 0;
  if (current_context() != nullptr) DRIVER(cuCtxGetDevice, &device);
  return device;
}

CUcontext primary_context(int device) {
  static std::mutex mutex;
  static std::array<CUcontext, max_devices> contexts;
  DRIVER(cuDeviceGet, &device, device);
  const std::lock_guard lock(mutex);
  CUcontext& context = contexts.at(device);
  if (context == nullptr) DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  return context;
}

void ensure_context() {
  if (current_context() == nullptr) DRIVER(cuCtxSetCurrent, primary_context(0));
}

}  // namespace cudart_sim

using namespace cudart_sim;

extern "C" {

CUresult cudaDriverGetVersion(int* version) {
  return api(Needs::nothing, [&] { DRIVER(cuDriverGetVersion, version); });
}

CUresult cudaRuntimeGetVersion(int* version) {
  return api(Needs::nothing, [&] { *version = runtime_version(); });
}

CUresult cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                          unsigned long long flags,
                                          CUdriverProcAddressQueryResult* status) {
  return api(Needs::init, [&] {
    DRIVER(cuGetProcAddress, name, function, static_cast<int>(version), flags, status);
  });
}

CUresult cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                 CUdriverProcAddressQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, function, runtime_version(), flags, status);
}
}
