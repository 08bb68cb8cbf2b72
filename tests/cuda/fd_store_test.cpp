// SPDX-License-Identifier: Apache-2.0
// This program links the static library and must call nothing in the CUDA layer, so that it has the
// descriptor store only if the build forces that in.
#include <gtest/gtest.h>

#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::detail {
namespace {

TEST(FdStore, IsSweptAlsoByAProgramThatNeverUsesAGpu) {
  EXPECT_NE(DomainState::sweep_hook, nullptr);
}

}  // namespace
}  // namespace tensorlease::detail
