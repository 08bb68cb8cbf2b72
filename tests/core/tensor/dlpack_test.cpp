// SPDX-License-Identifier: Apache-2.0
// Tests the DLPack conversions with the system's `dlpack.h`, not the library's copy.
#include "tensorlease/dlpack.hpp"

#include <dlpack/dlpack.h>

#include <array>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

// The fields of DLManagedTensorVersioned, which the header of an older system lacks.
struct Versioned {
  struct {
    std::uint32_t major;
    std::uint32_t minor;
  } version;
  void* manager_ctx;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  DLTensor dl_tensor;
};

// Another library's description of two floats, which counts its deletions.
template <typename Managed>
struct Foreign {
  explicit Foreign(float* data) {
    if constexpr (std::is_same_v<Managed, Versioned>) managed.version = {1, 0};
    managed.dl_tensor = {data, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, nullptr, sizeof(float)};
    managed.manager_ctx = &deletions;
    managed.deleter = [](Managed* self) { ++*static_cast<int*>(self->manager_ctx); };
  }
  std::int64_t size = 2;
  int deletions = 0;
  Managed managed{};
};

template <typename Managed>
struct DLPack : InDomain {};
using Kinds = ::testing::Types<DLManagedTensor, Versioned>;
TYPED_TEST_SUITE(DLPack, Kinds, );

TYPED_TEST(DLPack, LendsAViewUntilItsDeleterRuns) {
  Tensor tensor = this->domain.zeros({4, 6}, float32).transpose(0, 1).slice(0, 1, 3);
  auto* managed = to_dlpack<TypeParam>(tensor);
  const DLTensor& view = managed->dl_tensor;
  EXPECT_EQ(view.data, tensor.data());
  tensor = {};
  EXPECT_EQ(view.device.device_type, kDLCPU);
  EXPECT_EQ(view.dtype.code, kDLFloat);
  EXPECT_TRUE(Dims(view.shape, view.ndim) == Dims({2, 4}));
  EXPECT_TRUE(Dims(view.strides, view.ndim) == Dims({1, 6}));
  EXPECT_EQ(this->domain.stats().held.storages, 1);
  managed->deleter(managed);
  this->domain.check_no_leaks();
}

TYPED_TEST(DLPack, AViewOfALoanComesBackWithNoCopy) {
  const Tensor tensor = this->domain.zeros({8}, float32);
  auto* lent = to_dlpack<TypeParam>(tensor);
  Foreign<TypeParam> view(tensor.data<float>() + 2);
  const Tensor back = from_dlpack(this->domain, &view.managed);
  EXPECT_EQ(back.data(), tensor.data<float>() + 3);
  EXPECT_EQ(view.deletions, 1);

  const Domain other = Domain::open(unique_name());
  EXPECT_TRUE(Domain::of(back.storage()) == this->domain);
  EXPECT_TRUE(Domain::of(from_dlpack(other, lent).storage()) == other);
}

TYPED_TEST(DLPack, PrivateMemoryIsCopied) {
  std::array<float, 3> values{1, 2, 3};
  Foreign<TypeParam> foreign(values.data());
  const Tensor copy = from_dlpack(this->domain, &foreign.managed);
  values = {};
  EXPECT_EQ(copy.data<float>()[0], 2);
  EXPECT_EQ(copy.data<float>()[1], 3);
  EXPECT_EQ(foreign.deletions, 1);
}

TYPED_TEST(DLPack, WhatIsRefusedIsStillDeleted) {
  Foreign<TypeParam> foreign(nullptr);
  foreign.managed.dl_tensor.device.device_type = kDLMetal;
  EXPECT_THROW(static_cast<void>(from_dlpack(this->domain, &foreign.managed)), InvalidArgument);
  EXPECT_EQ(foreign.deletions, 1);
  EXPECT_THROW(static_cast<void>(to_dlpack<TypeParam>({})), InvalidArgument);
}

}  // namespace
}  // namespace tensorlease::test
