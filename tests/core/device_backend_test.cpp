// SPDX-License-Identifier: Apache-2.0
// Tests device backends in the static library, in a program that calls nothing in cuda/.
#include "tensorlease/core/device_backend.hpp"

#include <dlpack/dlpack.h>

#include <array>

#include "support/in_domain.hpp"
#include "tensorlease/core/member.hpp"
#include "tensorlease/from_dlpack.hpp"

namespace tensorlease::test {
namespace {

const bool cuda_was_registered_before_main = detail::has_device_backend(detail::cuda_device);

TEST(DeviceBackends, CudaRegistersItselfBeforeStaticConstructorsRun) {
  EXPECT_TRUE(cuda_was_registered_before_main);
}

// A backend whose device memory is host memory. It implements only what an import needs.
class CopyingBackend final : public detail::DeviceBackend {
  std::byte* data(detail::LocalHold& /*local*/) const override { return nullptr; }
  [[nodiscard]] int device_of(const Tensor& /*tensor*/) const override { return 0; }
  void use_on(const Tensor& /*tensor*/, void* /*stream*/) const override {}
  void hold_for_all_streams(const Tensor& /*tensor*/) const override {}
  Tensor copy(detail::Member& member, std::span<const std::byte> bytes, int /*device*/,
              void* /*stream*/) const override {
    const Storage storage = member.allocate(bytes.size());
    std::ranges::copy(bytes, storage.data());
    return {storage, uint8, {std::ssize(bytes)}};
  }
};

using DeviceImport = InDomain;

TEST_F(DeviceImport, CopiesThroughTheBackendAndKeepsTheStrides) {
  static constexpr CopyingBackend backend;
  detail::register_device_backend(static_cast<detail::DeviceType>(kDLExtDev), backend);
  std::array<float, 4> values{1, 2, 3, 4};
  std::int64_t size = 2;
  std::int64_t stride = -2;
  DLManagedTensor managed{};
  managed.dl_tensor = {&values[3], {kDLExtDev, 0}, 1, {kDLFloat, 32, 1}, &size, &stride, 0};

  const Tensor copy = from_dlpack(domain, &managed);
  values = {};
  EXPECT_EQ(copy.storage().size(), 3 * sizeof(float));
  EXPECT_EQ(*copy.select(0, 0).data<float>(), 4);
  EXPECT_EQ(*copy.select(0, 1).data<float>(), 2);
}

}  // namespace
}  // namespace tensorlease::test
