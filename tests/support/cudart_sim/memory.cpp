// SPDX-License-Identifier: Apache-2.0
// Allocates, registers, shares and copies memory.
#include <array>

#include "support/cudart_sim/runtime.hpp"

using namespace cudart_sim;

// This is cudaMemcpyKind.
enum class Direction { host_to_host, host_to_device, device_to_host, device_to_device, inferred };

// These are the leading fields of cudaPointerAttributes.
struct PointerAttributes {
  unsigned type;  // Unknown memory has 0, host memory 1, device memory 2 and managed memory 3.
  int device;
  void* on_device;
  void* on_host;
};

namespace {

PointerAttributes describe_pointer(const void* pointer) {
  constexpr unsigned managed = 3;
  PointerAttributes found{};
  int is_managed = 0;
  std::array which{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                   CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER,
                   CU_POINTER_ATTRIBUTE_IS_MANAGED};
  std::array<void*, which.size()> to{&found.type, &found.device, &found.on_device, &found.on_host,
                                     &is_managed};
  DRIVER(cuPointerGetAttributes, which.size(), which.data(), to.data(), address_of(pointer));
  if (is_managed != 0) found.type = managed;
  return found;
}

void queue_copy(void* to, const void* from, size_t size, Direction direction, CUstream stream) {
  switch (direction) {
    case Direction::host_to_device:
      return DRIVER(cuMemcpyHtoDAsync, address_of(to), from, size, stream);
    case Direction::device_to_host:
      return DRIVER(cuMemcpyDtoHAsync, to, address_of(from), size, stream);
    case Direction::device_to_device:
      return DRIVER(cuMemcpyDtoDAsync, address_of(to), address_of(from), size, stream);
    default:
      return DRIVER(cuMemcpyAsync, address_of(to), address_of(from), size, stream);
  }
}

}  // namespace

extern "C" {

CUresult cudaMalloc(void** pointer, size_t size) {
  return api(Needs::context, [&] {
    *pointer = nullptr;
    if (size > 0) DRIVER(cuMemAlloc, as_address(pointer), size);
  });
}

CUresult cudaMallocManaged(void** pointer, size_t size, unsigned flags) {
  return api(Needs::context, [&] { DRIVER(cuMemAllocManaged, as_address(pointer), size, flags); });
}

CUresult cudaFree(void* pointer) {
  return api(Needs::context, [&] {
    if (pointer != nullptr) DRIVER(cuMemFree, address_of(pointer));
  });
}

CUresult cudaMemGetInfo(size_t* available, size_t* total) {
  return api(Needs::context, [&] { DRIVER(cuMemGetInfo, available, total); });
}

CUresult cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  return api(Needs::context, [&] {
    *pointer = nullptr;
    if (size > 0) DRIVER(cuMemHostAlloc, pointer, size, flags);
  });
}

CUresult cudaMallocHost(void** pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }

CUresult cudaFreeHost(void* pointer) {
  return api(Needs::context, [&] { DRIVER(cuMemFreeHost, pointer); });
}

CUresult cudaHostRegister(void* pointer, size_t size, unsigned flags) {
  return api(Needs::context, [&] { DRIVER(cuMemHostRegister, pointer, size, flags); });
}

CUresult cudaHostUnregister(void* pointer) {
  return api(Needs::context, [&] { DRIVER(cuMemHostUnregister, pointer); });
}

CUresult cudaHostGetDevicePointer(void** on_device, void* pointer, unsigned flags) {
  return api(Needs::context,
             [&] { DRIVER(cuMemHostGetDevicePointer, as_address(on_device), pointer, flags); });
}

CUresult cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
  return api(Needs::init, [&] { *attributes = describe_pointer(pointer); });
}

CUresult cudaIpcGetMemHandle(CUipcMemHandle* handle, void* pointer) {
  return api(Needs::context, [&] { DRIVER(cuIpcGetMemHandle, handle, address_of(pointer)); });
}

CUresult cudaIpcOpenMemHandle(void** pointer, CUipcMemHandle handle, unsigned flags) {
  return api(Needs::context,
             [&] { DRIVER(cuIpcOpenMemHandle, as_address(pointer), handle, flags); });
}

CUresult cudaIpcCloseMemHandle(void* pointer) {
  return api(Needs::context, [&] { DRIVER(cuIpcCloseMemHandle, address_of(pointer)); });
}

CUresult cudaMemcpy(void* to, const void* from, size_t size, Direction /*direction*/) {
  return api(Needs::context, [&] { DRIVER(cuMemcpy, address_of(to), address_of(from), size); });
}

CUresult cudaMemcpyAsync(void* to, const void* from, size_t size, Direction direction,
                         CUstream stream) {
  return api(Needs::context, [&] { queue_copy(to, from, size, direction, stream); });
}

CUresult cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                             size_t size, CUstream stream) {
  return api(Needs::context,
             [&] { queue_copy(to, from, size, Direction::device_to_device, stream); });
}

CUresult cudaMemsetAsync(void* to, int value, size_t size, CUstream stream) {
  return api(Needs::context, [&] {
    DRIVER(cuMemsetD8Async, address_of(to), static_cast<unsigned char>(value), size, stream);
  });
}

CUresult cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}
}
