// SPDX-License-Identifier: Apache-2.0
// Creates, records and shares events.
#include "support/cudart_sim/runtime.hpp"

using namespace cudart_sim;

#if CUDA_VERSION < 12080
extern "C" CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end);
#endif

extern "C" {

CUresult cudaEventCreateWithFlags(CUevent* event, unsigned flags) {
  return api(Needs::context, [&] { DRIVER(cuEventCreate, event, flags); });
}

CUresult cudaEventCreate(CUevent* event) { return cudaEventCreateWithFlags(event, 0); }

CUresult cudaEventDestroy(CUevent event) {
  return api(Needs::context, [&] { DRIVER(cuEventDestroy, event); });
}

CUresult cudaEventRecord(CUevent event, CUstream stream) {
  return api(Needs::context, [&] { DRIVER(cuEventRecord, event, stream); });
}

CUresult cudaEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  return flags == 0 ? cudaEventRecord(event, stream) : unimplemented("cudaEventRecordExternal");
}

CUresult cudaEventQuery(CUevent event) {
  return api(Needs::context, [&] { DRIVER(cuEventQuery, event); });
}

CUresult cudaEventSynchronize(CUevent event) {
  return api(Needs::context, [&] { DRIVER(cuEventSynchronize, event); });
}

CUresult cudaEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return api(Needs::context, [&] { DRIVER(cuEventElapsedTime_v2, milliseconds, start, end); });
}

CUresult cudaIpcGetEventHandle(CUipcEventHandle* handle, CUevent event) {
  return api(Needs::context, [&] { DRIVER(cuIpcGetEventHandle, handle, event); });
}

CUresult cudaIpcOpenEventHandle(CUevent* event, CUipcEventHandle handle) {
  return api(Needs::context, [&] { DRIVER(cuIpcOpenEventHandle, event, handle); });
}
}
