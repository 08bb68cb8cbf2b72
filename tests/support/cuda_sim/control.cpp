// SPDX-License-Identifier: Apache-2.0
// This file has the switches, counts and injected failures that control.hpp gives access to.
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "support/cuda_sim/captures.hpp"
#include "support/cuda_sim/driver.hpp"
#include "support/cuda_sim/streams.hpp"

namespace cuda_sim {

constinit Driver driver;
thread_local bool in_host_function = false;

namespace {

constinit Call any_call{"*", 0, 0, nullptr, nullptr};
std::int64_t failures = 0;

Call& call_or_any(std::string_view name) { return name == "*" ? any_call : call_named(name); }

void set(const std::string& name, std::int64_t value) {
#define X(member, initial)          \
  if (name == #member) {            \
    driver.switches.member = value; \
    return;                         \
  }
  CUDA_SIM_SWITCHES(X)
#undef X
  diagnose("there is no switch named '%s'", name.c_str());
}

void plan_failure(Call& call, CUresult error, std::int64_t skip, std::int64_t times) {
  call.error = error;
  call.skip = skip;
  call.times = times;
}

void fail_if_due(Call& call) {
  if (call.times <= 0 || call.skip-- > 0) return;
  --call.times;
  ++failures;
  throw Refusal{call.error};
}

// Failures are not injected into these calls, since no caller could do anything about them.
bool is_exempt(std::string_view name) {
  return name.starts_with("cuGetError") || name == "cuCtxPopCurrent";
}

void read_environment() {
  std::array<char, 64> name{};
  int used = 0;
  long value = 0;
  for (const char* rest = std::getenv("CUDA_SIM"); rest != nullptr && *rest != 0;) {
    if (std::sscanf(rest, "%63[^=]=%ld%n", name.data(), &value, &used) != 2) {
      diagnose("CUDA_SIM wants NAME=NUMBER, not '%s'", rest);
    }
    set(name.data(), value);
    rest += used + (rest[used] == ',' ? 1 : 0);
  }
  if (const char* text = std::getenv("CUDA_SIM_FAIL"); text != nullptr && *text != 0) {
    long skip = 0;
    long times = 1;
    if (std::sscanf(text, "%63[^:]:%ld:%ld:%ld", name.data(), &value, &skip, &times) < 2) {
      diagnose("CUDA_SIM_FAIL wants CALL:ERROR[:SKIP[:TIMES]], not '%s'", text);
    }
    plan_failure(call_or_any(name.data()), static_cast<CUresult>(value), skip, times);
  }
}

__attribute__((constructor)) void on_load() {
  read_environment();
  ::pthread_atfork(
      [] {
        driver.mutex.lock();
        hold_address_space();
      },
      [] { driver.mutex.unlock(); },
      [] {
        driver.forked = driver.initialised;
        driver.mutex.unlock();
      });
}

}  // namespace

void diagnose(const char* format, ...) {
  std::array<char, 512> text{};
  std::va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text.data(), text.size(), format, arguments);
  va_end(arguments);
  std::fprintf(stderr, "simulated CUDA driver, process %d: %s\n", ::getpid(), text.data());
  std::abort();
}

bool alive(pid_t pid) {
  char first = 0;
  return ::readlink(("/proc/" + std::to_string(pid) + "/exe").c_str(), &first, 1) > 0;
}

int open_theirs(pid_t pid, int fd) {
  // The descriptor's number may have been reused, and opening some other kinds of file has effects.
  const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd);
  std::array<char, 32> target{};
  if (::readlink(path.c_str(), target.data(), target.size() - 1) < 0) return -1;
  if (!std::string_view(target.data()).starts_with("/memfd:cuda-sim")) return -1;
  return ::open(path.c_str(), O_RDWR | O_CLOEXEC);
}

void admit(Call& call, Needs needs) {
  ++call.count;
  ++any_call.count;
  fail_if_due(call);
  if (any_call.times > 0 && !is_exempt(call.name)) fail_if_due(any_call);
  if (needs == Needs::nothing) return;
  expect(driver.initialised && !driver.forked, CUDA_ERROR_NOT_INITIALIZED);
  expect(!in_host_function, CUDA_ERROR_NOT_PERMITTED);
  if (needs >= Needs::no_fault) {
    wait_for_driver_lock();
    expect(driver.sticky == CUDA_SUCCESS, driver.sticky);
  }
  if (needs == Needs::context) current_device();
  refuse_if_unsafe_in_capture(call.name);
}

#pragma GCC visibility push(default)
extern "C" {

void cuda_sim_set(const char* name, std::int64_t value) {
  const std::lock_guard lock(driver.mutex);
  set(name, value);
  wake_device();
}

void cuda_sim_fail(const char* call, CUresult error, std::int64_t skip, std::int64_t times) {
  const std::lock_guard lock(driver.mutex);
  plan_failure(call_or_any(call), error, skip, times);
}

std::int64_t cuda_sim_stop_failing() {
  const std::lock_guard lock(driver.mutex);
  any_call.times = 0;
  for (std::size_t i = 0; Call* call = call_at(i); ++i) call->times = 0;
  const std::int64_t happened = failures;
  failures = 0;
  return happened;
}

std::int64_t cuda_sim_calls(const char* call) {
  const std::lock_guard lock(driver.mutex);
  return call_or_any(call).count;
}

const char* cuda_sim_call_name(int index) {
  const Call* call = call_at(index);
  return call == nullptr ? nullptr : call->name;
}

std::int64_t cuda_sim_live(const char* kind) {
  const std::lock_guard lock(driver.mutex);
  for (const auto count :
       {count_memory, count_handles, count_imports, count_events, count_streams}) {
    if (const std::int64_t found = count(kind); found >= 0) return found;
  }
  diagnose("there is no kind of object named '%s'", kind);
}

void cuda_sim_fault() {
  const std::lock_guard lock(driver.mutex);
  driver.sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
}
}
#pragma GCC visibility pop

}  // namespace cuda_sim
