// SPDX-License-Identifier: Apache-2.0
// Tests what TENSORLEASE_GUARD does with GPU tensors, and with host tensors that a GPU reads.
#include "on_gpu.hpp"

namespace tensorlease::test {
namespace {

using GuardedOnGpu = OnGpu;

TEST_F(GuardedOnGpu, AGpuTensorArrivesWithOneWarning) {
  start([](Parent& parent) {
    set_environment("TENSORLEASE_GUARD", "1");
    const Side side(parent);
    const Cache cache = side.domain.cache("c", {.temporary = true});
    cache.put(0, {{"t", side.pooled(1)}});
    ::testing::internal::CaptureStderr();
    EXPECT_TRUE(side.holds(cache.get(0).value().at("t"), 1));
    EXPECT_TRUE(mentions(::testing::internal::GetCapturedStderr(),
                         {R"(a GPU tensor from cache "c")", "neither write-protects nor poisons"}));
    ::testing::internal::CaptureStderr();
    EXPECT_TRUE(cache.get(0));
    EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
  }).join();
}

TEST_F(GuardedOnGpu, AGuardedTensorIsPinnedInPlaceAndUploaded) {
  start([](Parent& parent) {
    set_environment("TENSORLEASE_GUARD", "1");
    const Side side(parent);
    const Cache cache = side.domain.cache("c", {.temporary = true});
    const Tensor own = filled(side.domain, mib, 7);
    cache.put(0, {{"t", own}});
    const Tensor guarded = cache.get(0).value().at("t");
    EXPECT_NE(guarded.data(), own.data());
    EXPECT_EQ(cuda::pin(guarded), cuda::pin(own));
    EXPECT_TRUE(is_filled(cuda::to_host(side.domain, cuda::copy(side.domain, guarded, 0)), 7));
  }).join();
}

}  // namespace
}  // namespace tensorlease::test
