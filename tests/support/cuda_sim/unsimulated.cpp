// SPDX-License-Identifier: Apache-2.0
// Defines the calls that torch's libraries must find in order to load, and that are not simulated.
#include "support/cuda_sim/driver.hpp"

#define UNSIMULATED(name)                                                                     \
  extern "C" __attribute__((visibility("default"))) void unsimulated_##name() __asm__(#name); \
  void unsimulated_##name() { cuda_sim::diagnose(#name " is not simulated"); }

UNSIMULATED(cuFuncGetAttribute)
UNSIMULATED(cuFuncSetAttribute)
UNSIMULATED(cuFuncSetCacheConfig)
UNSIMULATED(cuLaunchCooperativeKernel)
UNSIMULATED(cuLaunchKernelEx)
UNSIMULATED(cuLinkAddData_v2)
UNSIMULATED(cuLinkComplete)
UNSIMULATED(cuLinkCreate_v2)
UNSIMULATED(cuModuleLoad)
UNSIMULATED(cuModuleLoadDataEx)
UNSIMULATED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
UNSIMULATED(cuTensorMapEncodeTiled)
