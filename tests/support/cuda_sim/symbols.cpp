// SPDX-License-Identifier: Apache-2.0
// This file lists the names and versions of the calls, as in cudaTypedefs.h, and the names of
// errors.
#include <iterator>

#include "support/cuda_sim/driver.hpp"

// PLAIN(name, since), or RENAMED(name, since, current) where cuda.h turns the name into name_v2.
#define CALLS(PLAIN, RENAMED)                          \
  PLAIN(cuCtxEnablePeerAccess, 4000)                   \
  PLAIN(cuCtxGetCurrent, 4000)                         \
  PLAIN(cuCtxGetDevice, 2000)                          \
  PLAIN(cuCtxGetStreamPriorityRange, 5050)             \
  RENAMED(cuCtxPopCurrent, 2000, 4000)                 \
  RENAMED(cuCtxPushCurrent, 2000, 4000)                \
  PLAIN(cuCtxRecordEvent, 12050)                       \
  PLAIN(cuCtxSetCurrent, 4000)                         \
  PLAIN(cuCtxSynchronize, 2000)                        \
  PLAIN(cuDeviceCanAccessPeer, 4000)                   \
  PLAIN(cuDeviceGet, 2000)                             \
  PLAIN(cuDeviceGetAttribute, 2000)                    \
  PLAIN(cuDeviceGetCount, 2000)                        \
  PLAIN(cuDeviceGetName, 2000)                         \
  RENAMED(cuDeviceGetUuid, 9020, 11040)                \
  PLAIN(cuDevicePrimaryCtxGetState, 7000)              \
  RENAMED(cuDevicePrimaryCtxRelease, 7000, 11000)      \
  PLAIN(cuDevicePrimaryCtxRetain, 7000)                \
  RENAMED(cuDeviceTotalMem, 2000, 3020)                \
  PLAIN(cuDriverGetVersion, 2020)                      \
  PLAIN(cuEventCreate, 2000)                           \
  RENAMED(cuEventDestroy, 2000, 4000)                  \
  RENAMED(cuEventElapsedTime, 2000, 12080)             \
  PLAIN(cuEventQuery, 2000)                            \
  PLAIN(cuEventRecord, 2000)                           \
  PLAIN(cuEventSynchronize, 2000)                      \
  PLAIN(cuGetErrorName, 6000)                          \
  PLAIN(cuGetErrorString, 6000)                        \
  RENAMED(cuGetProcAddress, 11030, 12000)              \
  PLAIN(cuGraphDestroy, 10000)                         \
  PLAIN(cuGraphExecDestroy, 10000)                     \
  PLAIN(cuGraphGetNodes, 10000)                        \
  PLAIN(cuGraphInstantiateWithFlags, 11040)            \
  PLAIN(cuGraphLaunch, 10000)                          \
  PLAIN(cuInit, 2000)                                  \
  PLAIN(cuIpcCloseMemHandle, 4010)                     \
  PLAIN(cuIpcGetEventHandle, 4010)                     \
  PLAIN(cuIpcGetMemHandle, 4010)                       \
  PLAIN(cuIpcOpenEventHandle, 4010)                    \
  RENAMED(cuIpcOpenMemHandle, 4010, 11000)             \
  PLAIN(cuLaunchHostFunc, 10000)                       \
  PLAIN(cuLaunchKernel, 4000)                          \
  PLAIN(cuMemAddressFree, 10020)                       \
  PLAIN(cuMemAddressReserve, 10020)                    \
  RENAMED(cuMemAlloc, 2000, 3020)                      \
  PLAIN(cuMemAllocAsync, 11020)                        \
  RENAMED(cuMemAllocHost, 2000, 3020)                  \
  PLAIN(cuMemAllocManaged, 6000)                       \
  PLAIN(cuMemCreate, 10020)                            \
  PLAIN(cuMemExportToShareableHandle, 10020)           \
  RENAMED(cuMemFree, 2000, 3020)                       \
  PLAIN(cuMemFreeAsync, 11020)                         \
  PLAIN(cuMemFreeHost, 2000)                           \
  RENAMED(cuMemGetAddressRange, 2000, 3020)            \
  PLAIN(cuMemGetAllocationGranularity, 10020)          \
  PLAIN(cuMemGetAllocationPropertiesFromHandle, 10020) \
  RENAMED(cuMemGetInfo, 2000, 3020)                    \
  PLAIN(cuMemHostAlloc, 2020)                          \
  RENAMED(cuMemHostGetDevicePointer, 2020, 3020)       \
  RENAMED(cuMemHostRegister, 4000, 6050)               \
  PLAIN(cuMemHostUnregister, 4000)                     \
  PLAIN(cuMemImportFromShareableHandle, 10020)         \
  PLAIN(cuMemMap, 10020)                               \
  PLAIN(cuMemRelease, 10020)                           \
  PLAIN(cuMemRetainAllocationHandle, 11000)            \
  PLAIN(cuMemSetAccess, 10020)                         \
  PLAIN(cuMemUnmap, 10020)                             \
  PLAIN(cuMemcpy, 4000)                                \
  PLAIN(cuMemcpyAsync, 4000)                           \
  RENAMED(cuMemcpyDtoD, 2000, 3020)                    \
  RENAMED(cuMemcpyDtoDAsync, 3000, 3020)               \
  RENAMED(cuMemcpyDtoH, 2000, 3020)                    \
  RENAMED(cuMemcpyDtoHAsync, 2000, 3020)               \
  RENAMED(cuMemcpyHtoD, 2000, 3020)                    \
  RENAMED(cuMemcpyHtoDAsync, 2000, 3020)               \
  RENAMED(cuMemsetD32, 2000, 3020)                     \
  PLAIN(cuMemsetD32Async, 3020)                        \
  RENAMED(cuMemsetD8, 2000, 3020)                      \
  PLAIN(cuMemsetD8Async, 3020)                         \
  PLAIN(cuModuleGetFunction, 2000)                     \
  PLAIN(cuModuleLoadData, 2000)                        \
  PLAIN(cuModuleUnload, 2000)                          \
  PLAIN(cuPointerGetAttribute, 4000)                   \
  PLAIN(cuPointerGetAttributes, 7000)                  \
  PLAIN(cuStreamAddCallback, 5000)                     \
  RENAMED(cuStreamBeginCapture, 10000, 10010)          \
  PLAIN(cuStreamCreate, 2000)                          \
  PLAIN(cuStreamCreateWithPriority, 5050)              \
  RENAMED(cuStreamDestroy, 2000, 4000)                 \
  PLAIN(cuStreamEndCapture, 10000)                     \
  RENAMED(cuStreamGetCaptureInfo, 10010, 12030)        \
  PLAIN(cuStreamGetCtx, 9020)                          \
  PLAIN(cuStreamGetId, 12000)                          \
  PLAIN(cuStreamGetPriority, 5050)                     \
  PLAIN(cuStreamIsCapturing, 10000)                    \
  PLAIN(cuStreamQuery, 2000)                           \
  PLAIN(cuStreamSynchronize, 2000)                     \
  PLAIN(cuStreamWaitEvent, 3020)                       \
  RENAMED(cuStreamWaitValue32, 8000, 11070)            \
  RENAMED(cuStreamWaitValue64, 9000, 11070)            \
  RENAMED(cuStreamWriteValue32, 8000, 11070)           \
  RENAMED(cuStreamWriteValue64, 9000, 11070)           \
  PLAIN(cuThreadExchangeStreamCaptureMode, 10010)

// The bare symbol of a renamed call is its obsolete variant.
#define IGNORE(name, since)
#define OBSOLETE(name, since, current)                                                     \
  extern "C" __attribute__((visibility("default"))) void obsolete_##name() __asm__(#name); \
  void obsolete_##name() { cuda_sim::diagnose("the obsolete variant of " #name " was called"); }
CALLS(IGNORE, OBSOLETE)

namespace cuda_sim {
namespace {

template <typename Function>
auto erased(Function* function) {
  return reinterpret_cast<void (*)()>(function);
}

// Later versions of these calls take other parameters, under the same name.
auto successor(std::string_view name, int version) -> void (*)() {
  if (name == "cuCtxGetDevice" && version >= 13000) return erased(cuCtxGetDevice_v2);
  if (name == "cuCtxSynchronize" && version >= 13000) return erased(cuCtxSynchronize_v2);
  if (name == "cuStreamGetCtx" && version >= 12050) return erased(cuStreamGetCtx_v2);
  return nullptr;
}

Call* find_call(std::string_view name) {
  for (std::size_t i = 0; Call* call = call_at(i); ++i) {
    if (name == call->name) return call;
  }
  return nullptr;
}

void name_error(CUresult error, const char** text) {
#define NAME(code) \
  if (error == CUDA_##code) *text = "CUDA_" #code;
  out(text) = nullptr;
  NAME(SUCCESS);
  NAME(ERROR_INVALID_VALUE);
  NAME(ERROR_OUT_OF_MEMORY);
  NAME(ERROR_NOT_INITIALIZED);
  NAME(ERROR_DEINITIALIZED);
  NAME(ERROR_NO_DEVICE);
  NAME(ERROR_INVALID_DEVICE);
  NAME(ERROR_INVALID_CONTEXT);
  NAME(ERROR_MAP_FAILED);
  NAME(ERROR_ALREADY_MAPPED);
  NAME(ERROR_PEER_ACCESS_UNSUPPORTED);
  NAME(ERROR_INVALID_PTX);
  NAME(ERROR_OPERATING_SYSTEM);
  NAME(ERROR_INVALID_HANDLE);
  NAME(ERROR_ILLEGAL_STATE);
  NAME(ERROR_NOT_FOUND);
  NAME(ERROR_NOT_READY);
  NAME(ERROR_ILLEGAL_ADDRESS);
  NAME(ERROR_PEER_ACCESS_ALREADY_ENABLED);
  NAME(ERROR_CONTEXT_IS_DESTROYED);
  NAME(ERROR_TOO_MANY_PEERS);
  NAME(ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  NAME(ERROR_HOST_MEMORY_NOT_REGISTERED);
  NAME(ERROR_LAUNCH_FAILED);
  NAME(ERROR_NOT_PERMITTED);
  NAME(ERROR_NOT_SUPPORTED);
  NAME(ERROR_SYSTEM_DRIVER_MISMATCH);
  NAME(ERROR_STREAM_CAPTURE_UNSUPPORTED);
  NAME(ERROR_STREAM_CAPTURE_INVALIDATED);
  NAME(ERROR_STREAM_CAPTURE_MERGE);
  NAME(ERROR_STREAM_CAPTURE_UNMATCHED);
  NAME(ERROR_STREAM_CAPTURE_UNJOINED);
  NAME(ERROR_STREAM_CAPTURE_ISOLATION);
  NAME(ERROR_STREAM_CAPTURE_IMPLICIT);
  NAME(ERROR_CAPTURED_EVENT);
  NAME(ERROR_STREAM_CAPTURE_WRONG_THREAD);
  NAME(ERROR_UNKNOWN);
#undef NAME
  expect(*text != nullptr);
}

}  // namespace

Call* call_at(std::size_t index) {
#define PLAIN(name, since) Call{#name, since, since, erased(name), nullptr},
#define RENAMED(name, since, current) Call{#name, since, current, erased(name), obsolete_##name},
  static Call calls[] = {CALLS(PLAIN, RENAMED)};
  return index < std::size(calls) ? &calls[index] : nullptr;
}

Call& call_named(std::string_view name) {
  if (name.ends_with("_v2") || name.ends_with("_v3")) name.remove_suffix(3);
  Call* const call = find_call(name);
  if (call == nullptr) {
    diagnose("there is no call named '%.*s'", static_cast<int>(name.size()), name.data());
  }
  return *call;
}

}  // namespace cuda_sim

using namespace cuda_sim;

CUresult cuGetErrorName(CUresult error, const char** text) {
  return api(Needs::nothing, [&] { name_error(error, text); });
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  return api(Needs::nothing, [&] { name_error(error, text); });
}

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  return api(Needs::nothing, [&] {
    expect(name != nullptr && version <= driver.switches.driver_version);
    if ((flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0) {
      diagnose("the per-thread variant of %s is not simulated", name);
    }
    out(function) = nullptr;
    const Call* const call = find_call(name);
    auto found = CU_GET_PROC_ADDRESS_SUCCESS;
    if (call == nullptr || call->since > driver.switches.driver_version) {
      found = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    } else if (version < call->since) {
      found = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    } else if (const auto later = successor(name, version)) {
      *function = reinterpret_cast<void*>(later);
    } else {
      *function =
          reinterpret_cast<void*>(version < call->current ? call->obsolete : call->function);
    }
    if (status != nullptr) *status = found;
  });
}
