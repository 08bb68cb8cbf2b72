// SPDX-License-Identifier: Apache-2.0
// Counts, selects and synchronises devices.
#include "support/cudart_sim/runtime.hpp"

using namespace cudart_sim;

extern "C" {

CUresult cudaGetDeviceCount(int* count) {
  return api(Needs::nothing, [&] {
    *count = 0;
    initialise();
    DRIVER(cuDeviceGetCount, count);
  });
}

CUresult cudaGetDevice(int* device) {
  return api(Needs::init, [&] { *device = current_device(); });
}

CUresult cudaSetDevice(int device) {
  return api(Needs::init, [&] { DRIVER(cuCtxSetCurrent, primary_context(device)); });
}

CUresult cudaDeviceSynchronize() {
  return api(Needs::context, [&] { DRIVER(cuCtxSynchronize, ); });
}

CUresult cudaDeviceGetAttribute(int* value, CUdevice_attribute which, int device) {
  return api(Needs::init, [&] { DRIVER(cuDeviceGetAttribute, value, which, device); });
}

CUresult cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return api(Needs::init, [&] { DRIVER(cuDeviceCanAccessPeer, can, device, peer); });
}

CUresult cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return api(Needs::context, [&] { DRIVER(cuCtxEnablePeerAccess, primary_context(peer), flags); });
}
}
