// SPDX-License-Identifier: Apache-2.0
// Tests the registration of host memory.
#include <sys/mman.h>

#include <algorithm>

#include "cuda_sim/driver_test.hpp"

namespace tensorlease::test {
namespace {

using namespace gpu;

GPU_TEST(DriverRegistration, IsMadeOnceAndCopiesFromItAreQueued) {
  void* const mapping =
      ::mmap(nullptr, block, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(mapping, MAP_FAILED);
  auto* const data = static_cast<std::uint8_t*>(mapping);
  std::fill_n(data, block, 1);
  EXPECT_EQ(cuMemHostRegister(data, 0, 0), CUDA_ERROR_INVALID_VALUE);
  CU(cuMemHostRegister(data, block, 0));
  EXPECT_EQ(cuMemHostRegister(data, block, 0), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);

  const Stream stream;
  const Memory memory(block);
  Gate gate(stream.get());
  CU(cuMemcpyHtoDAsync(memory.get(), data, block, stream.get()));
  data[0] = 2;
  gate.open();
  EXPECT_EQ(download(memory.get(), 1, stream.get()).front(), 2);
  CU(cuMemHostUnregister(data));
  EXPECT_EQ(cuMemHostUnregister(data), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

GPU_TEST(SimulatedRegistration, ChecksOverlapAndProtection) {
  const SharedPages pages;
  CU(cuMemHostRegister(pages.data + mib, mib, 0));
  EXPECT_EQ(cuMemHostRegister(pages.data, block, 0), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  EXPECT_EQ(cuMemHostUnregister(pages.data), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  checked(::mprotect(pages.data, mib, PROT_READ), "mprotect");
  EXPECT_EQ(cuMemHostRegister(pages.data, mib, 0), CUDA_ERROR_INVALID_VALUE);
  CU(cuMemHostRegister(pages.data, mib, CU_MEMHOSTREGISTER_READ_ONLY));
  CU(cuMemHostUnregister(pages.data));
  sim::set("register_shared", 0);
  EXPECT_EQ(cuMemHostRegister(pages.data, mib, CU_MEMHOSTREGISTER_READ_ONLY),
            CUDA_ERROR_INVALID_VALUE);
  sim::set("read_only_register", 0);
  EXPECT_EQ(cuMemHostRegister(pages.data, mib, CU_MEMHOSTREGISTER_READ_ONLY),
            CUDA_ERROR_NOT_SUPPORTED);
}

TEST(SimulatedRegistration, NoticesReplacedPages) {
  const auto upload_after = [](void (*change)(const SharedPages&)) {
    const SharedPages pages;
    CU(cuMemHostRegister(pages.data, block, 0));
    change(pages);
    CU(cuMemcpyHtoD(Memory(1).get(), pages.data, 1));
  };
  const auto punch = [](const SharedPages& pages) {
    pages.punch();
    pages.data[0] = 1;
  };
  expect_death("replaced while registered", [&] { upload_after(punch); });
  expect_death("replaced while registered", [&] {
    upload_after([](const SharedPages& pages) {
      ASSERT_EQ(::mmap(pages.data, mib, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                       pages.file.get(), mib),
                pages.data);
    });
  });
  Child::fork([&](Parent&) {
    use_device();
    upload_after([](const SharedPages& pages) { pages.data[0] = 1; });
    sim::set("replaced_pages");
    upload_after(punch);
  }).join();
}

}  // namespace
}  // namespace tensorlease::test
