// SPDX-License-Identifier: Apache-2.0
// Tests that, without CUDA, a request for a GPU is a clear error and host sharing still works.
#include <dlfcn.h>

#include "support/in_domain.hpp"
#include "tensorlease/cuda.hpp"

namespace tensorlease::test {
namespace {

using WithoutCuda = InDomain;

bool driver_is_loaded() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != nullptr; }

TEST_F(WithoutCuda, AGpuRequestIsAClearErrorAndHostSharingGoesOn) {
  if (HAS_CUDA && dlopen("libcuda.so.1", RTLD_NOW) != nullptr) GTEST_SKIP() << "there is a driver";
  EXPECT_EQ(cuda::device_count(), 0);
  const char* cause = HAS_CUDA ? "no NVIDIA driver" : "CUDA is off";
  EXPECT_ERROR(cuda::empty(domain, {4}, float32), DeviceError, cause);
  EXPECT_ERROR(cuda::pin(filled(domain, kib, 1)), DeviceError, cause);
  EXPECT_ERROR(cuda::driver_info(), DeviceError, cause);
  EXPECT_TRUE(cuda::collect(domain));

  const Queue queue = domain.queue("q");
  put(queue, numbered(domain, 5));
  const Message message = next(queue);
  cuda::use_on(message, nullptr);
  EXPECT_FALSE(message.at("n").storage().on_device());
  EXPECT_EQ(number_of(message), 5);
  EXPECT_FALSE(driver_is_loaded());
}

}  // namespace
}  // namespace tensorlease::test
