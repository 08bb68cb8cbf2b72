// SPDX-License-Identifier: Apache-2.0
// The CUDA driver, opened on first use, and its devices.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <cstdint>
#include <exception>
#include <string>
#include <vector>

// X(member, call, the version whose parameters it has)
#define TENSORLEASE_DRIVER_CALLS(X)                                      \
  X(init, cuInit, 2000)                                                  \
  X(get_version, cuDriverGetVersion, 2020)                               \
  X(get_error_name, cuGetErrorName, 6000)                                \
  X(get_device_count, cuDeviceGetCount, 2000)                            \
  X(get_device, cuDeviceGet, 2000)                                       \
  X(get_device_attribute, cuDeviceGetAttribute, 2000)                    \
  X(get_device_name, cuDeviceGetName, 2000)                              \
  X(get_device_uuid, cuDeviceGetUuid, 11040)                             \
  X(get_total_memory, cuDeviceTotalMem, 3020)                            \
  X(get_free_memory, cuMemGetInfo, 3020)                                 \
  X(retain_context, cuDevicePrimaryCtxRetain, 7000)                      \
  X(get_context, cuCtxGetCurrent, 4000)                                  \
  X(push_context, cuCtxPushCurrent, 4000)                                \
  X(pop_context, cuCtxPopCurrent, 4000)                                  \
  X(synchronize_context, cuCtxSynchronize, 2000)                         \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010)     \
  X(create_stream, cuStreamCreate, 2000)                                 \
  X(query_stream, cuStreamQuery, 2000)                                   \
  X(synchronize_stream, cuStreamSynchronize, 2000)                       \
  X(write_value, cuStreamWriteValue32, 11070)                            \
  X(wait_value, cuStreamWaitValue32, 11070)                              \
  X(create_event, cuEventCreate, 2000)                                   \
  X(destroy_event, cuEventDestroy, 4000)                                 \
  X(record_event, cuEventRecord, 2000)                                   \
  X(query_event, cuEventQuery, 2000)                                     \
  X(export_event, cuIpcGetEventHandle, 4010)                             \
  X(open_event, cuIpcOpenEventHandle, 4010)                              \
  X(get_pointer_attributes, cuPointerGetAttributes, 7000)                \
  X(get_address_range, cuMemGetAddressRange, 3020)                       \
  X(allocate, cuMemAlloc, 3020)                                          \
  X(free, cuMemFree, 3020)                                               \
  X(export_memory, cuIpcGetMemHandle, 4010)                              \
  X(open_memory, cuIpcOpenMemHandle, 11000)                              \
  X(close_memory, cuIpcCloseMemHandle, 4010)                             \
  X(get_granularity, cuMemGetAllocationGranularity, 10020)               \
  X(create_chunk, cuMemCreate, 10020)                                    \
  X(retain_chunk, cuMemRetainAllocationHandle, 11000)                    \
  X(release_chunk, cuMemRelease, 10020)                                  \
  X(get_chunk_properties, cuMemGetAllocationPropertiesFromHandle, 10020) \
  X(export_chunk, cuMemExportToShareableHandle, 10020)                   \
  X(import_chunk, cuMemImportFromShareableHandle, 10020)                 \
  X(reserve_addresses, cuMemAddressReserve, 10020)                       \
  X(free_addresses, cuMemAddressFree, 10020)                             \
  X(map, cuMemMap, 10020)                                                \
  X(unmap, cuMemUnmap, 10020)                                            \
  X(set_access, cuMemSetAccess, 10020)                                   \
  X(register_host, cuMemHostRegister, 6050)                              \
  X(unregister_host, cuMemHostUnregister, 4000)                          \
  X(get_device_pointer, cuMemHostGetDevicePointer, 3020)                 \
  X(copy_async, cuMemcpyAsync, 4000)

namespace tensorlease::detail {

/// Throws `OutOfMemory` or `DeviceError`.
[[noreturn]] void throw_driver_error(const char* call, CUresult result);
/// Whether the process's work on the device has ended for good.
bool is_fatal(CUresult result) noexcept;

template <typename Function>
struct Call;

template <typename... Args>
struct Call<CUresult (*)(Args...)> {
  void operator()(Args... args) const {
    if (const CUresult result = attempt(args...); result != CUDA_SUCCESS) fail(result);
  }
  [[noreturn]] void fail(CUresult result) const { throw_driver_error(name, result); }
  /// For giving something back, where an error can only leak it.
  bool insist(Args... args) const noexcept {  // NOLINT(modernize-use-nodiscard)
    return attempt(args...) == CUDA_SUCCESS || attempt(args...) == CUDA_SUCCESS;
  }

  CUresult (*attempt)(Args...) = nullptr;
  const char* name = nullptr;
};

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define TENSORLEASE_MEMBER(member, call, version) Call<PFN_##call##_v##version> member;
  TENSORLEASE_DRIVER_CALLS(TENSORLEASE_MEMBER)
#undef TENSORLEASE_MEMBER
  Call<PFN_cuCtxRecordEvent_v12050> record_context;  ///< absent before 12.5
  int version = 0;
};

/// Finds the calls without initialising CUDA. Throws `DeviceError`.
Driver load_driver();
/// The initialised driver. Throws `DeviceError`, and always does in a child forked after that.
const Driver& driver();
bool is_forked_from_cuda() noexcept;

using Uuid = std::array<char, 16>;
std::string format_uuid(const Uuid& uuid);

/// A device that this process can see. It lasts as long as the process.
struct Gpu {
  int ordinal = 0;
  CUdevice device = 0;
  Uuid uuid{};
  bool shares_descriptors = false;
};

const std::vector<Gpu>& gpus();
// Both throw `DeviceError` if there is no such device.
const Gpu& gpu_at(int ordinal);
const Gpu& gpu_with(const Uuid& uuid);

/// The device's primary context, which is retained once and never released.
CUcontext context_of(const Gpu& gpu);

/// Makes a device's context current on this thread for as long as it exists.
class Current {
 public:
  explicit Current(const Gpu& gpu);
  ~Current();
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;

 private:
  bool pushed_ = false;
};

/// For destructors: runs `action(driver())` in a device's context, unless that cannot be had.
template <typename Action>
void clean_up(const Gpu& gpu, Action action) noexcept {
  for (int tries = 0; tries < 2; ++tries) {
    try {
      const Current current(gpu);
      return action(driver());
    } catch (const std::exception&) {
      continue;
    }
  }
}

inline CUdeviceptr address_of(const void* pointer) noexcept {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
inline std::byte* to_pointer(CUdeviceptr address) noexcept {
  return reinterpret_cast<std::byte*>(address);
}

}  // namespace tensorlease::detail
