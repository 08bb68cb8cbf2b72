// SPDX-License-Identifier: Apache-2.0
// The CUDA driver, which is opened on first use, and its devices and contexts.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "tensorlease/core/cleanup.hpp"

// The driver calls that this layer makes. Each entry has the member of `Driver`, the driver's name
// for the call, and the CUDA version whose signature is wanted.
#define TENSORLEASE_DRIVER_CALLS(X)                                    \
  X(init, cuInit, 2000)                                                \
  X(get_version, cuDriverGetVersion, 2020)                             \
  X(get_error_name, cuGetErrorName, 6000)                              \
  X(get_device_count, cuDeviceGetCount, 2000)                          \
  X(get_device, cuDeviceGet, 2000)                                     \
  X(get_device_attribute, cuDeviceGetAttribute, 2000)                  \
  X(get_device_name, cuDeviceGetName, 2000)                            \
  X(get_device_uuid, cuDeviceGetUuid, 11040)                           \
  X(get_total_memory, cuDeviceTotalMem, 3020)                          \
  X(get_free_memory, cuMemGetInfo, 3020)                               \
  X(retain_context, cuDevicePrimaryCtxRetain, 7000)                    \
  X(get_context_state, cuDevicePrimaryCtxGetState, 7000)               \
  X(get_context, cuCtxGetCurrent, 4000)                                \
  X(push_context, cuCtxPushCurrent, 4000)                              \
  X(pop_context, cuCtxPopCurrent, 4000)                                \
  X(synchronize_context, cuCtxSynchronize, 2000)                       \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010)   \
  X(create_stream, cuStreamCreate, 2000)                               \
  X(get_capture_status, cuStreamIsCapturing, 10000)                    \
  X(query_stream, cuStreamQuery, 2000)                                 \
  X(synchronize_stream, cuStreamSynchronize, 2000)                     \
  X(write_value, cuStreamWriteValue32, 11070)                          \
  X(wait_value, cuStreamWaitValue32, 11070)                            \
  X(create_event, cuEventCreate, 2000)                                 \
  X(destroy_event, cuEventDestroy, 4000)                               \
  X(record_event, cuEventRecord, 2000)                                 \
  X(query_event, cuEventQuery, 2000)                                   \
  X(export_event, cuIpcGetEventHandle, 4010)                           \
  X(open_event, cuIpcOpenEventHandle, 4010)                            \
  X(get_pointer_attributes, cuPointerGetAttributes, 7000)              \
  X(get_address_range, cuMemGetAddressRange, 3020)                     \
  X(allocate, cuMemAlloc, 3020)                                        \
  X(free, cuMemFree, 3020)                                             \
  X(export_memory, cuIpcGetMemHandle, 4010)                            \
  X(open_memory, cuIpcOpenMemHandle, 11000)                            \
  X(close_memory, cuIpcCloseMemHandle, 4010)                           \
  X(get_granularity, cuMemGetAllocationGranularity, 10020)             \
  X(create_vmm, cuMemCreate, 10020)                                    \
  X(retain_vmm, cuMemRetainAllocationHandle, 11000)                    \
  X(release_vmm, cuMemRelease, 10020)                                  \
  X(get_vmm_properties, cuMemGetAllocationPropertiesFromHandle, 10020) \
  X(export_vmm, cuMemExportToShareableHandle, 10020)                   \
  X(import_vmm, cuMemImportFromShareableHandle, 10020)                 \
  X(reserve_addresses, cuMemAddressReserve, 10020)                     \
  X(free_addresses, cuMemAddressFree, 10020)                           \
  X(map, cuMemMap, 10020)                                              \
  X(unmap, cuMemUnmap, 10020)                                          \
  X(set_access, cuMemSetAccess, 10020)                                 \
  X(register_host, cuMemHostRegister, 6050)                            \
  X(unregister_host, cuMemHostUnregister, 4000)                        \
  X(get_device_pointer, cuMemHostGetDevicePointer, 3020)               \
  X(copy_async, cuMemcpyAsync, 4000)

namespace tensorlease::detail {

/// Throws `OutOfMemory` or `DeviceError` for a driver call that returned `result`.
[[noreturn]] void throw_driver_error(const char* call, CUresult result);
/// Returns whether `result` means that the context is broken, so that its queued work never ends.
bool is_fatal(CUresult result) noexcept;

template <typename Function>
struct Call;

/// One function of the driver. Calling this object throws on an error; `attempt` returns the code.
template <typename... Args>
struct Call<CUresult (*)(Args...)> {
  void operator()(Args... args) const {
    if (const CUresult result = attempt(args...); result != CUDA_SUCCESS) fail(result);
  }
  /// Makes the call, and returns whether it gave the error `expected`. Other errors throw.
  [[nodiscard]] bool fails_with(CUresult expected, Args... args) const {
    const CUresult result = attempt(args...);
    if (result != CUDA_SUCCESS && result != expected) fail(result);
    return result == expected;
  }
  [[noreturn]] void fail(CUresult result) const { throw_driver_error(name, result); }
  /// Makes the call, and once more if it fails. Returns whether it succeeded. This is for releasing
  /// a resource, where an error can only cause a leak.
  bool retry(Args... args) const noexcept {  // NOLINT(modernize-use-nodiscard)
    return attempt(args...) == CUDA_SUCCESS || attempt(args...) == CUDA_SUCCESS;
  }

  CUresult (*attempt)(Args...) = nullptr;
  const char* name = nullptr;
};

/// The table of driver calls.
struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define TENSORLEASE_MEMBER(member, call, version) Call<PFN_##call##_v##version> member;
  TENSORLEASE_DRIVER_CALLS(TENSORLEASE_MEMBER)
#undef TENSORLEASE_MEMBER
  Call<PFN_cuCtxRecordEvent_v12050> record_context;  ///< Null before CUDA 12.5.
  int version = 0;
};

/// Opens the driver and looks up its calls, without initialising CUDA. Throws `DeviceError`.
Driver load_driver();
/// Returns the driver, which the first call initialises. Throws `DeviceError` if that fails, and
/// always in a child that was forked after the initialisation.
const Driver& driver();
/// Returns whether this process was forked after this library had begun to initialise CUDA.
bool is_forked_from_cuda() noexcept;

using Uuid = std::array<char, 16>;
std::string format_uuid(const Uuid& uuid);

/// A device that this process can see. The object lasts as long as the process.
struct Gpu {
  int ordinal = 0;
  CUdevice device = 0;
  Uuid uuid{};
  bool supports_vmm_sharing = false;  ///< Whether VMM memory can be exported as a descriptor.
};

const std::vector<Gpu>& gpus();
// These two functions throw `DeviceError` if this process cannot see the device.
const Gpu& gpu_at(int ordinal);
const Gpu& gpu_with(const Uuid& uuid);

/// Returns the device's primary context, which is retained once and never released.
CUcontext context_of(const Gpu& gpu);

/// Returns whether this process has the device's primary context, or may have it.
bool is_in_use(const Gpu& gpu) noexcept;

/// Returns a new non-blocking stream of this library's own, which is never destroyed.
CUstream create_private_stream(const Gpu& gpu);
bool is_private_stream(CUstream stream) noexcept;

/// Puts this thread in the relaxed capture mode until the object is destroyed. In any other mode, a
/// call that allocates, registers, queries or waits invalidates a capture that is under way.
class RelaxedCaptureMode : boost::noncopyable {
 public:
  RelaxedCaptureMode();
  ~RelaxedCaptureMode();

  /// Leaves a thread of this library in that mode for good.
  static void keep_on_this_thread() noexcept;

 private:
  std::optional<CUstreamCaptureMode> previous_;
};

/// Makes a device's primary context current on this thread until the object is destroyed. This is
/// enough for calls that only queue work.
class CurrentContext : boost::noncopyable {
 public:
  explicit CurrentContext(const Gpu& gpu);
  ~CurrentContext();

 private:
  bool pushed_ = false;
};

/// Prepares this thread for any call on a device.
class ContextGuard {
 public:
  explicit ContextGuard(const Gpu& gpu) : context_(gpu) {}

 private:
  CurrentContext context_;
  RelaxedCaptureMode mode_;
};

/// Runs `action(driver())` under a `Guard`, for code that must not throw. If that throws, this
/// function tries once more and then gives up.
template <typename Guard = ContextGuard, typename Action>
void try_in_context(const Gpu& gpu, Action action) noexcept {
  const auto run = [&] {
    const Guard guard(gpu);
    action(driver());
  };
  if (!ignore_errors(run)) ignore_errors(run);
}

/// Does the same for calls whose arguments name their context, so that a first try needs no guard.
template <typename Action>
void call_with_context_if_needed(const Gpu& gpu, Action action) noexcept {
  if (!ignore_errors([&] { action(driver()); })) try_in_context(gpu, action);
}

inline CUdeviceptr address_of(const void* pointer) noexcept {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
inline std::byte* to_pointer(CUdeviceptr address) noexcept {
  return reinterpret_cast<std::byte*>(address);
}

}  // namespace tensorlease::detail
