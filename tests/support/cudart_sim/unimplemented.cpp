// SPDX-License-Identifier: Apache-2.0
// Defines the other functions that torch imports, so that each says its name and fails. A function
// that is not defined at all reaches NVIDIA's runtime, which refuses the simulated driver.
#include <cstdio>

#include "support/cudart_sim/runtime.hpp"

CUresult cudart_sim::unimplemented(const char* what) {
  std::fprintf(stderr, "the stand-in for libcudart does not implement %s\n", what);
  return remember(CUDA_ERROR_NOT_SUPPORTED);
}

#define UNIMPLEMENTED(name) \
  extern "C" CUresult name() { return cudart_sim::unimplemented(#name); }

UNIMPLEMENTED(cudaDeviceGetDefaultMemPool)
UNIMPLEMENTED(cudaDeviceGetGraphMemAttribute)
UNIMPLEMENTED(cudaDeviceSetGraphMemAttribute)
UNIMPLEMENTED(cudaFreeAsync)
UNIMPLEMENTED(cudaFuncGetAttributes)
UNIMPLEMENTED(cudaFuncSetAttribute)
UNIMPLEMENTED(cudaGetSymbolAddress)
UNIMPLEMENTED(cudaGraphAddNode)
UNIMPLEMENTED(cudaGraphConditionalHandleCreate)
UNIMPLEMENTED(cudaGraphDebugDotPrint)
UNIMPLEMENTED(cudaGraphNodeGetDependencies)
UNIMPLEMENTED(cudaGraphRetainUserObject)
UNIMPLEMENTED(cudaKernelSetAttributeForDevice)
UNIMPLEMENTED(cudaLaunchCooperativeKernel)
UNIMPLEMENTED(cudaLibraryGetGlobal)
UNIMPLEMENTED(cudaLibraryGetKernel)
UNIMPLEMENTED(cudaLibraryGetKernelCount)
UNIMPLEMENTED(cudaLibraryGetManaged)
UNIMPLEMENTED(cudaLibraryGetUnifiedFunction)
UNIMPLEMENTED(cudaLibraryLoadData)
UNIMPLEMENTED(cudaLibraryLoadFromFile)
UNIMPLEMENTED(cudaLibraryUnload)
UNIMPLEMENTED(cudaMallocAsync)
UNIMPLEMENTED(cudaMemPoolGetAttribute)
UNIMPLEMENTED(cudaMemPoolSetAccess)
UNIMPLEMENTED(cudaMemPoolSetAttribute)
UNIMPLEMENTED(cudaMemPoolTrimTo)
UNIMPLEMENTED(cudaMemcpy2DAsync)
UNIMPLEMENTED(cudaMemcpyToSymbol)
UNIMPLEMENTED(cudaOccupancyMaxActiveBlocksPerMultiprocessor)
UNIMPLEMENTED(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
UNIMPLEMENTED(cudaProfilerStart)
UNIMPLEMENTED(cudaProfilerStop)
UNIMPLEMENTED(cudaStreamBeginCaptureToGraph)
UNIMPLEMENTED(cudaStreamUpdateCaptureDependencies)
UNIMPLEMENTED(cudaUserObjectCreate)
UNIMPLEMENTED(cudaUserObjectRelease)
