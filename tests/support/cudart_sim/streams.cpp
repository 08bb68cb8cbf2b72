// SPDX-License-Identifier: Apache-2.0
// Creates streams, waits for them and queues host functions.
#include "support/cudart_sim/runtime.hpp"

using namespace cudart_sim;

extern "C" {

CUresult cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return api(Needs::context, [&] { DRIVER(cuCtxGetStreamPriorityRange, least, greatest); });
}

CUresult cudaStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return api(Needs::context, [&] { DRIVER(cuStreamCreateWithPriority, stream, flags, priority); });
}

CUresult cudaStreamCreateWithFlags(CUstream* stream, unsigned flags) {
  return api(Needs::context, [&] { DRIVER(cuStreamCreate, stream, flags); });
}

CUresult cudaStreamCreate(CUstream* stream) { return cudaStreamCreateWithFlags(stream, 0); }

CUresult cudaStreamDestroy(CUstream stream) {
  return api(Needs::context, [&] { DRIVER(cuStreamDestroy, stream); });
}

CUresult cudaStreamGetPriority(CUstream stream, int* priority) {
  return api(Needs::context, [&] { DRIVER(cuStreamGetPriority, stream, priority); });
}

CUresult cudaStreamQuery(CUstream stream) {
  return api(Needs::context, [&] { DRIVER(cuStreamQuery, stream); });
}

CUresult cudaStreamSynchronize(CUstream stream) {
  return api(Needs::context, [&] { DRIVER(cuStreamSynchronize, stream); });
}

CUresult cudaStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return api(Needs::context, [&] { DRIVER(cuStreamWaitEvent, stream, event, flags); });
}

CUresult cudaLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return api(Needs::context, [&] { DRIVER(cuLaunchHostFunc, stream, function, data); });
}

CUresult cudaStreamAddCallback(CUstream stream, CUstreamCallback function, void* data,
                               unsigned flags) {
  return api(Needs::context, [&] { DRIVER(cuStreamAddCallback, stream, function, data, flags); });
}
}
