// SPDX-License-Identifier: Apache-2.0
// Controls the simulated driver. Everything here concerns the calling process alone, and nothing
// initialises CUDA. Calls are named without a version, as in "cuMemAlloc".
//
// The environment reaches programs that cannot use this header:
//   CUDA_SIM=devices=1,blocking_free=1    sets switches
//   CUDA_SIM_FAIL=cuMemAlloc:2:0:1        as `fail`, with the error's number
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tensorlease::test::sim {

/// Device memory holds this byte before it is written, and after it is freed.
inline constexpr std::uint8_t poison = 0xA5;
/// A dead process's queued writes leave this byte behind.
inline constexpr std::uint8_t late_byte = 0xDE;

namespace detail {

inline void* find(const char* name) {
  static void* const driver = ::dlopen("libcuda.so.1", RTLD_NOW);
  return driver == nullptr ? nullptr : ::dlsym(driver, name);
}

template <typename Result, typename... Args>
Result call(const char* name, Args... args) {
  void* const function = find(name);
  if (function == nullptr) throw std::logic_error(std::string(name) + " needs the simulation");
  return reinterpret_cast<Result (*)(Args...)>(function)(args...);
}

}  // namespace detail

/// Returns whether libcuda.so.1 is the simulation. If it is not, the other functions throw.
inline bool active() { return detail::find("cuda_sim_set") != nullptr; }

/// Sets one of the switches in switches.hpp. A fork inherits it, and an exec does not.
inline void set(const char* name, std::int64_t value = 1) {
  detail::call<void>("cuda_sim_set", name, value);
}

/// Lets `skip` uses of `call` pass, then makes `times` of them return `error` without any effect.
/// With "*", it counts uses of every call but cuGetErrorName, cuGetErrorString and cuCtxPopCurrent.
inline void fail(const char* call, CUresult error, std::int64_t skip = 0, std::int64_t times = 1) {
  detail::call<void>("cuda_sim_fail", call, error, skip, times);
}
/// Withdraws every failure that has not happened yet, and returns how many have happened.
inline std::int64_t stop_failing() { return detail::call<std::int64_t>("cuda_sim_stop_failing"); }

/// Returns how often `call` has been made. With "*", it counts all calls together.
inline std::int64_t calls(const char* call = "*") {
  return detail::call<std::int64_t>("cuda_sim_calls", call);
}
/// Returns the name of the simulation's call number `index`, or null past the last call.
inline const char* call_name(int index) {
  return detail::call<const char*>("cuda_sim_call_name", index);
}

/// Counts the objects of a kind: "allocations", "imports", "handles", "mappings", "reservations",
/// "registrations", "events" (created here), "imported_events", "streams", "bytes" (of device
/// memory allocated here) or "work" (queued operations).
inline std::int64_t live(const char* kind) {
  return detail::call<std::int64_t>("cuda_sim_live", kind);
}

/// While paused, no stream of this process makes progress. `gpu::Gate` holds up a single stream.
inline void pause() { set("paused", 1); }
inline void resume() { set("paused", 0); }

/// Gives the process the sticky error 700, as a kernel that follows a wild pointer does.
inline void fault() { detail::call<void>("cuda_sim_fault"); }

}  // namespace tensorlease::test::sim
