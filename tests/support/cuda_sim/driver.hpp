// SPDX-License-Identifier: Apache-2.0
// This file has the simulated driver's state, and the wrapper through which every call enters.
//
// One mutex guards everything. Calls hold it, and so does queued work while it runs. A call that
// waits gives the mutex up, but one that drains the device keeps other calls out. Processes share
// nothing but anonymous files, which a peer opens through /proc or receives as descriptors, so
// unrelated runs never meet and nothing outlives its users.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#if CUDA_VERSION < 13000
#define cuDeviceGetUuid cuDeviceGetUuid_v2  // NOLINT(readability-identifier-naming)
extern "C" CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext context);
extern "C" CUresult cuCtxSynchronize_v2(CUcontext context);
#undef cuEventElapsedTime
#define cuEventElapsedTime cuEventElapsedTime_v2  // NOLINT(readability-identifier-naming)
extern "C" CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end);
#undef cuStreamGetCaptureInfo
#define cuStreamGetCaptureInfo cuStreamGetCaptureInfo_v3  // NOLINT(readability-identifier-naming)
#endif
#pragma GCC visibility pop

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <mutex>
#include <string_view>
#include <type_traits>

#include "support/cuda_sim/switches.hpp"

namespace cuda_sim {

inline constexpr int max_devices = 8;

struct Switches {
#define X(name, value) std::int64_t name = (value);
  CUDA_SIM_SWITCHES(X)
#undef X
};

/// A primary context. Inside the simulation, a device is its number in the machine, not an ordinal.
struct Context {
  int retains = 0;
  unsigned peers = 0;  // This has a bit for each device whose memory this context may use.
};

struct Driver {
  std::mutex mutex;
  Switches switches;
  bool initialised = false;
  bool forked = false;
  bool draining = false;  // This stands for the lock that a real driver holds while it drains.
  CUresult sticky = CUDA_SUCCESS;
  pid_t pid = 0;
  std::uint64_t last_id = 0;
  std::uint64_t incarnation = 0;  // This differs between processes, even if they have one pid.
  int visible_count = 0;
  std::array<int, max_devices> visible{};
  std::array<Context, max_devices> contexts;
};

extern Driver driver;
extern thread_local bool in_host_function;

/// Throwing this exception makes a call fail.
struct Refusal {
  CUresult error;
};

inline void expect(bool condition, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Refusal{error};
}

/// Reports undefined behaviour, and aborts.
[[noreturn]] __attribute__((format(printf, 1, 2))) void diagnose(const char* format, ...);

/// Returns a number that never repeats within a process.
inline std::uint64_t new_id() { return ++driver.last_id; }
/// Makes a handle that is neither a valid pointer nor one of the special streams.
template <typename Handle>
Handle new_handle() {
  return reinterpret_cast<Handle>(new_id() << 4);
}

/// Returns false from the moment that the process starts to close its files.
bool alive(pid_t pid);
/// Returns a descriptor for the file that another process has open as `fd`, or -1.
int open_theirs(pid_t pid, int fd);

/// Makes this process's address space last until its forked children have closed the descriptor
/// that stands for /dev/nvidia-uvm. It is called before each fork.
void hold_address_space();

int device_of(CUdevice ordinal);
int device_of(CUcontext context);
/// Returns a device's ordinal, or -1 for a hidden device.
CUdevice ordinal_of(int device);
CUcontext context_of(int device);
int current_device();

struct Call {
  const char* name;
  int since;    // This is the first driver version that has the name.
  int current;  // From this version on, a lookup gives `function`.
  void (*function)();
  void (*obsolete)();  // A lookup for an earlier version gives this function.
  std::int64_t count = 0;
  CUresult error = CUDA_SUCCESS;
  std::int64_t skip = 0;
  std::int64_t times = 0;
};

/// Returns the call with this index, or null past the last call.
Call* call_at(std::size_t index);
Call& call_named(std::string_view name);

/// These values say what a call requires. Each value includes the values before it.
enum class Needs { nothing, init, no_fault, context };

/// Counts a call, and refuses it if a failure is due, its needs are not met, or a capture forbids
/// it. A call that needs a working device first waits until no other call is draining the device.
void admit(Call& call, Needs needs);

/// Runs the body of the calling function, which returns nothing for success.
template <typename Body>
// NOLINTNEXTLINE(bugprone-exception-escape): any other exception is a bug, and should end the test
CUresult api(Needs needs, Body body, const char* name = __builtin_FUNCTION()) noexcept {
  const std::lock_guard lock(driver.mutex);
  static Call& call = call_named(name);
  try {
    admit(call, needs);
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return CUDA_SUCCESS;
    } else {
      return body();
    }
  } catch (const Refusal& refusal) {
    return refusal.error;
  }
}

/// Returns the place where a call puts its result.
template <typename T>
T& out(T* pointer) {
  expect(pointer != nullptr);
  return *pointer;
}

/// Returns an object that is never destroyed, because the driver's threads run through `exit`.
template <typename T>
T& lasting() {
  static T& object = *new T;
  return object;
}

// Each part of the simulation counts its objects for `sim::live`, and returns -1 for other kinds.
std::int64_t count_memory(std::string_view kind);
std::int64_t count_handles(std::string_view kind);
std::int64_t count_imports(std::string_view kind);
std::int64_t count_events(std::string_view kind);
std::int64_t count_streams(std::string_view kind);

}  // namespace cuda_sim
