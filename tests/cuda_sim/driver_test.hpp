// SPDX-License-Identifier: Apache-2.0
// What the tests of the driver itself share.
//
// A `Driver` suite checks documented behaviour, on hardware too, and so tests the simulation's
// model. A `Simulated` suite checks the switches, the aborts, and what a real driver does not
// promise.
#pragma once

#include <sys/resource.h>

#include "support/gpu/sharing.hpp"
#include "support/gpu/testing.hpp"

/// The body gets a process of its own, with device 0 in use, so that the runner stays able to fork.
#define GPU_TEST(suite, name) \
  void body_##suite##name();  \
  TEST(suite, name) {         \
    Child::exec([](Parent&) { \
      gpu::use_device();      \
      body_##suite##name();   \
    }).join();                \
  }                           \
  void body_##suite##name()

namespace tensorlease::test {

inline void expect_death(const char* words, const std::function<void()>& body) {
  EXPECT_DEATH((set_limit(RLIMIT_CORE, 0), gpu::use_device(), body()), words);
}

template <typename T>
T attribute(CUpointer_attribute which, CUdeviceptr address) {
  T value{};
  CU(cuPointerGetAttribute(&value, which, address));
  return value;
}

inline bool stays_busy(const gpu::Stream& stream) {
  return !gpu::becomes_idle(stream, std::chrono::milliseconds(20));
}

}  // namespace tensorlease::test
