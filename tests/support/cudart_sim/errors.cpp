// SPDX-License-Identifier: Apache-2.0
// Keeps each thread's last error, and names errors.
#include <utility>

#include "support/cudart_sim/runtime.hpp"

namespace cudart_sim {
namespace {

thread_local CUresult last_error = CUDA_SUCCESS;

struct ErrorText {
  int number;
  const char* name;
  const char* text;
};

// Programs look for some of these texts, so they are the runtime's own.
constexpr ErrorText error_texts[] = {
    {0, "cudaSuccess", "no error"},
    {1, "cudaErrorInvalidValue", "invalid argument"},
    {2, "cudaErrorMemoryAllocation", "out of memory"},
    {3, "cudaErrorInitializationError", "initialization error"},
    {9, "cudaErrorInvalidConfiguration", "invalid configuration argument"},
    {35, "cudaErrorInsufficientDriver", "the stand-in for libcudart needs the simulated driver"},
    {100, "cudaErrorNoDevice", "no CUDA-capable device is detected"},
    {101, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {201, "cudaErrorDeviceUninitialized", "invalid device context"},
    {208, "cudaErrorAlreadyMapped", "resource already mapped"},
    {400, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
    {600, "cudaErrorNotReady", "device not ready"},
    {700, "cudaErrorIllegalAddress", "an illegal memory access was encountered"},
    {800, "cudaErrorNotPermitted", "operation not permitted"},
    {801, "cudaErrorNotSupported", "operation not supported"},
    {900, "cudaErrorStreamCaptureUnsupported", "operation not permitted when stream is capturing"},
    {901, "cudaErrorStreamCaptureInvalidated",
     "operation failed due to a previous error during capture"},
    {904, "cudaErrorStreamCaptureUnjoined", "capturing stream has unjoined work"},
    {905, "cudaErrorStreamCaptureIsolation",
     "dependency created on uncaptured work in another stream"},
    {906, "cudaErrorStreamCaptureImplicit",
     "operation would make the legacy stream depend on a capturing blocking stream"},
};

// An error that is not in the table gets the driver's name for it.
ErrorText describe_error(CUresult error) {
  for (const ErrorText& known : error_texts) {
    if (known.number == static_cast<int>(error)) return known;
  }
  const char* name = nullptr;
  try {
    DRIVER(cuGetErrorName, error, &name);
  } catch (const Failure&) {
    name = "unrecognized error code";
  }
  return {static_cast<int>(error), name, name};
}

}  // namespace

CUresult remember(CUresult error) {
  if (error != CUDA_ERROR_NOT_READY) last_error = error;
  return error;
}

}  // namespace cudart_sim

using namespace cudart_sim;

extern "C" {

CUresult cudaGetLastError() { return std::exchange(last_error, CUDA_SUCCESS); }
CUresult cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(CUresult error) { return describe_error(error).name; }
const char* cudaGetErrorString(CUresult error) { return describe_error(error).text; }
}
