// SPDX-License-Identifier: Apache-2.0
// This file has what the functions of the stand-in for libcudart share.
//
// NVIDIA's runtime checks the driver through undocumented tables, so it cannot run on the simulated
// one. The stand-in is preloaded, takes the place of its functions, and calls the driver's public
// API. The runtime's handles, flags and error numbers equal the driver's, so the driver's types
// serve for both: the runtime's headers need others that NVIDIA's Python package lacks.
#pragma once

#include <cuda.h>

#define CUDART_SIM_QUOTE(name) #name
/// Calls the driver, and fails the runtime's call if the driver fails. The driver is loaded at the
/// first call, so a program that never uses the runtime is left as it was.
#define DRIVER(name, ...)                                                          \
  cudart_sim::check([] {                                                           \
    static void* const symbol = cudart_sim::driver_symbol(CUDART_SIM_QUOTE(name)); \
    return reinterpret_cast<decltype(&(name))>(symbol);                            \
  }()(__VA_ARGS__))

namespace cudart_sim {

inline constexpr int max_devices = 8;

/// Throwing this exception makes a call fail.
struct Failure {
  CUresult error;
};

inline void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw Failure{result};
}

void* driver_symbol(const char* name);
/// Keeps the error for this thread's next cudaGetLastError, and returns it.
CUresult remember(CUresult error);

/// Says on the standard error that the stand-in lacks `what`, and returns an error for the caller.
CUresult unimplemented(const char* what);

void initialise();
/// Returns the device of this thread's context, or 0 if the thread has none.
int current_device();
/// Returns the device's primary context, which the runtime retains once and never releases.
CUcontext primary_context(int device);
/// Makes the primary context of device 0 current, unless this thread has a context.
void ensure_context();

/// These values say what a call requires. Each value includes the values before it.
enum class Needs { nothing, init, context };

/// Runs the body of one of the runtime's functions.
template <typename Body>
// NOLINTNEXTLINE(bugprone-exception-escape): any other exception is a bug, and should end the test
CUresult api(Needs needs, Body body) noexcept {
  try {
    if (needs >= Needs::init) initialise();
    if (needs == Needs::context) ensure_context();
    body();
    return CUDA_SUCCESS;
  } catch (const Failure& failure) {
    return remember(failure.error);
  }
}

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
inline CUdeviceptr* as_address(void** pointer) { return reinterpret_cast<CUdeviceptr*>(pointer); }

}  // namespace cudart_sim
