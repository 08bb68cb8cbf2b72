// SPDX-License-Identifier: Apache-2.0
// Tests tensors as views: dtypes, shapes, strides and their checks.
#include <array>
#include <complex>
#include <limits>
#include <numeric>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using Values = std::vector<std::int32_t>;
using Sizes = std::vector<std::int64_t>;

constexpr std::int64_t int64_max = std::numeric_limits<std::int64_t>::max();
constexpr std::int64_t int64_min = std::numeric_limits<std::int64_t>::min();

// Returns the elements in row-major order, found from the shape and strides alone.
Values values(const Tensor& tensor) {
  Values found;
  for (std::int64_t flat = 0; flat < tensor.numel(); ++flat) {
    std::int64_t offset = 0;
    std::int64_t rest = flat;
    for (std::size_t dim = tensor.ndim(); dim-- > 0; rest /= tensor.shape()[dim]) {
      offset += rest % tensor.shape()[dim] * tensor.strides()[dim];
    }
    found.push_back(tensor.data<std::int32_t>()[offset]);
  }
  return found;
}

struct Tensors : InDomain {
  Tensors() { std::iota(grid.data<std::int32_t>(), grid.data<std::int32_t>() + 12, 0); }

  Tensor grid = domain.empty({3, 4}, int32);
  Storage storage = grid.storage();
};

TEST_F(Tensors, AreRowMajorByDefault) {
  EXPECT_EQ(grid.ndim(), 2U);
  EXPECT_EQ(grid.shape(), Dims({3, 4}));
  EXPECT_EQ(grid.strides(), Dims({4, 1}));
  EXPECT_EQ(grid.numel(), 12);
  EXPECT_EQ(grid.nbytes(), 48U);
  EXPECT_EQ(storage.size(), 48U);
  EXPECT_EQ(grid.data(), storage.data());
  EXPECT_TRUE(grid.is_contiguous());
}

TEST_F(Tensors, EveryDtypeHasItsNameAndSizeAndSurvivesATrip) {
  struct Case {
    DType dtype;
    const char* name;
    std::size_t bytes_of_eight;
  };
  const std::vector<Case> cases{{boolean, "bool", 8},
                                {int8, "int8", 8},
                                {int16, "int16", 16},
                                {int32, "int32", 32},
                                {int64, "int64", 64},
                                {uint8, "uint8", 8},
                                {uint16, "uint16", 16},
                                {uint32, "uint32", 32},
                                {uint64, "uint64", 64},
                                {float16, "float16", 16},
                                {float32, "float32", 32},
                                {float64, "float64", 64},
                                {bfloat16, "bfloat16", 16},
                                {complex32, "complex32", 32},
                                {complex64, "complex64", 64},
                                {complex128, "complex128", 128},
                                {float8_e3m4, "float8_e3m4", 8},
                                {float8_e4m3, "float8_e4m3", 8},
                                {float8_e4m3b11fnuz, "float8_e4m3b11fnuz", 8},
                                {float8_e4m3fn, "float8_e4m3fn", 8},
                                {float8_e4m3fnuz, "float8_e4m3fnuz", 8},
                                {float8_e5m2, "float8_e5m2", 8},
                                {float8_e5m2fnuz, "float8_e5m2fnuz", 8},
                                {float8_e8m0fnu, "float8_e8m0fnu", 8},
                                {float6_e2m3fn, "float6_e2m3fn", 6},
                                {float6_e3m2fn, "float6_e3m2fn", 6},
                                {float4_e2m1fn, "float4_e2m1fn", 4},
                                {{DType::Code::float4_e2m1fn, 4, 2}, "float4_e2m1fn_x2", 8},
                                {{DType::Code::floating, 32, 3}, "float32_x3", 96}};
  const Queue queue = domain.queue("q");
  for (const auto& [dtype, name, bytes] : cases) {
    SCOPED_TRACE(name);
    EXPECT_EQ(to_string(dtype), name);
    const Tensor tensor = domain.zeros({2, 4}, dtype);
    EXPECT_EQ(tensor.nbytes(), bytes);
    EXPECT_EQ(tensor.storage().size(), bytes);
    put(queue, {{"t", tensor}});
    EXPECT_EQ(next(queue).at("t").dtype(), dtype);
    EXPECT_EQ(redeem(domain.ticket(tensor)).dtype(), dtype);
  }
}

TEST_F(Tensors, RefuseADtypeThatDescribesNothing) {
  EXPECT_ERROR(domain.empty({1}, {DType::Code::floating, 0}), InvalidArgument, "dtype");
  EXPECT_ERROR(domain.empty({1}, {DType::Code::floating, 32, 0}), InvalidArgument, "dtype");
  EXPECT_ERROR(domain.empty({1}, {static_cast<DType::Code>(200), 8}), InvalidArgument, "200");
}

TEST_F(Tensors, TypedAccessChecksTheDtype) {
  static_assert(dtype_of<bool>() == boolean && dtype_of<const std::uint16_t>() == uint16 &&
                dtype_of<double>() == float64 && dtype_of<std::complex<float>>() == complex64);
  EXPECT_EQ(grid.data<const std::int32_t>()[5], 5);
  EXPECT_ERROR(grid.data<float>(), InvalidArgument, "float32", "int32");
}

TEST_F(Tensors, MayHaveNoDimensions) {
  const Tensor scalar = grid.select(0, 1).select(0, 2);
  EXPECT_EQ(scalar.ndim(), 0U);
  EXPECT_EQ(values(scalar), Values{6});
  EXPECT_EQ(values(domain.copy(scalar)), Values{6});
  EXPECT_EQ(domain.empty({}, float64).nbytes(), 8U);
  EXPECT_ERROR(scalar.select(0, 0), InvalidArgument);
}

TEST_F(Tensors, MayHaveNoElements) {
  for (const Tensor& tensor :
       {domain.zeros({3, 0}, int32), grid.slice(1, 4, 4), domain.copy(nullptr, {3, 0}, int32)}) {
    EXPECT_TRUE(tensor);
    EXPECT_EQ(tensor.numel(), 0);
    EXPECT_EQ(tensor.nbytes(), 0U);
    EXPECT_TRUE(tensor.is_contiguous());
    EXPECT_EQ(domain.copy(tensor).shape(), Dims({3, 0}));
    EXPECT_EQ(redeem(domain.ticket(tensor)).shape(), Dims({3, 0}));
    EXPECT_EQ(tensor.select(0, 2).shape(), Dims({0}));
  }
  EXPECT_EQ(grid.slice(0, 3, 3).slice(1, 4, 4).numel(), 0);
  EXPECT_EQ(Tensor(storage, int32, {4}, {-1}, 12).slice(0, 4, 4).numel(), 0);
}

TEST_F(Tensors, MayHaveUpTo64Dimensions) {
  for (std::size_t ndim = 1; ndim <= Tensor::max_ndim; ++ndim) {
    Sizes shape(ndim, 1);
    shape.back() = 12;
    const Tensor tensor = redeem(domain.ticket(grid.reshape(shape).transpose(0, ndim - 1)));
    ASSERT_EQ(tensor.ndim(), ndim);
    EXPECT_EQ(tensor.shape()[0], 12);
    EXPECT_EQ(values(domain.copy(tensor)), values(grid));
    EXPECT_EQ(values(tensor.select(0, 7)), Values{7});
  }
  const Sizes too_many(65, 1);
  EXPECT_ERROR(domain.empty(too_many, int32), InvalidArgument, "65", "64");
  EXPECT_ERROR(Tensor(storage, int32, too_many), InvalidArgument, "65", "64");
}

TEST_F(Tensors, StridesMayBeNegativeOrZero) {
  const Tensor reversed(storage, int32, {2, 2}, {-4, -1}, 44);
  const Tensor repeated(storage, int32, {3, 2}, {0, 1}, 8);
  EXPECT_EQ(values(reversed), (Values{11, 10, 7, 6}));
  EXPECT_EQ(values(repeated), (Values{2, 3, 2, 3, 2, 3}));
  EXPECT_EQ(values(reversed.slice(0, 1, 2)), (Values{7, 6}));
  for (const Tensor& view : {reversed, repeated}) {
    EXPECT_FALSE(view.is_contiguous());
    EXPECT_EQ(values(redeem(domain.ticket(view))), values(view));
  }
}

TEST_F(Tensors, ViewsShareTheirStorage) {
  const Tensor column = grid.select(1, 1);
  EXPECT_EQ(values(column), (Values{1, 5, 9}));
  EXPECT_EQ(values(grid.slice(0, 1, 3).slice(1, 0, 4, 3)), (Values{4, 7, 8, 11}));
  EXPECT_EQ(values(grid.slice(0, 2, 3, int64_max)), (Values{8, 9, 10, 11}));
  EXPECT_EQ(values(grid.transpose(0, 1).select(0, 3)), (Values{3, 7, 11}));
  EXPECT_EQ(values(grid.slice(0, 1, 2).reshape({2, 2}).select(0, 1)), (Values{6, 7}));
  EXPECT_TRUE(grid.slice(0, 1, 2).is_contiguous());
  EXPECT_FALSE(column.is_contiguous());

  EXPECT_EQ(column.storage(), storage);
  EXPECT_EQ(column.byte_offset(), 4U);
  *column.data<std::int32_t>() = -1;
  EXPECT_EQ(grid.data<std::int32_t>()[1], -1);
}

TEST_F(Tensors, OneStorageTakesViewsOfDifferentDtypes) {
  const Tensor floats = grid.transpose(0, 1).view(float32);
  *floats.data<float>() = 1.0F;
  EXPECT_EQ(values(grid)[0], 0x3F800000);
  EXPECT_EQ(floats.strides(), Dims({1, 4}));
  EXPECT_EQ(grid.view(uint8).shape(), Dims({3, 16}));
  EXPECT_EQ(grid.view(int64).shape(), Dims({3, 2}));
  EXPECT_EQ(grid.view(float4_e2m1fn).shape(), Dims({3, 32}));
  EXPECT_EQ(values(grid.view(uint8).view(int32)), values(grid));
  EXPECT_EQ(Tensor(storage, float16, {4}, {}, 40).data(), storage.data() + 40);
}

TEST_F(Tensors, ElementsNarrowerThanAByteArePacked) {
  const std::array<std::uint8_t, 3> packed{0x21, 0x43, 0x05};
  const Tensor five = domain.copy(packed.data(), {5}, float4_e2m1fn);
  EXPECT_EQ(five.nbytes(), 3U);
  EXPECT_EQ(std::memcmp(five.data(), packed.data(), 3), 0);
  EXPECT_EQ(five.slice(0, 2, 4).byte_offset(), 1U);
  EXPECT_TRUE(is_filled(domain.copy(five.slice(0, 2, 4)), 0x43));
  EXPECT_ERROR(five.slice(0, 1, 3), InvalidArgument);  // The slice would start inside a byte.
  EXPECT_EQ(Tensor(five.storage(), float4_e2m1fn, {6}).nbytes(), 3U);
  EXPECT_ERROR(Tensor(five.storage(), float4_e2m1fn, {7}), InvalidArgument);
  EXPECT_EQ(domain.empty({3}, float6_e2m3fn).nbytes(), 3U);
}

TEST_F(Tensors, CopyingGathersStridedElements) {
  for (const Tensor& view :
       {grid, grid.transpose(0, 1), grid.slice(1, 1, 3), grid.slice(1, 0, 4, 2),
        Tensor(storage, int32, {2, 3, 2}, {-2, 4, 1}, 8), Tensor(storage, int32, {5}, {0}, 4)}) {
    const Tensor from_pointer = domain.copy(view.data(), view.shape(), int32, view.strides());
    for (const Tensor& copy : {from_pointer, domain.copy(view)}) {
      EXPECT_EQ(values(copy), values(view));
      EXPECT_EQ(copy.shape(), view.shape());
      EXPECT_TRUE(copy.is_contiguous());
      EXPECT_NE(copy.storage(), storage);
    }
  }
  EXPECT_EQ(values(Domain::open(unique_name()).copy(grid)), values(grid));
}

TEST_F(Tensors, CopyingRefusesABadSource) {
  EXPECT_ERROR(domain.copy(nullptr, {2}, int32), InvalidArgument, "null");
  EXPECT_ERROR(domain.copy(Tensor()), InvalidArgument, "null");
  EXPECT_ERROR(domain.copy(grid.data(), {3, 4}, int32, {1}), InvalidArgument, "strides");
}

TEST_F(Tensors, RefuseANegativeOrOverflowingShape) {
  EXPECT_ERROR(domain.empty({2, -3}, int32), InvalidArgument, "-3");
  EXPECT_ERROR(domain.zeros({-1, -1}, int32), InvalidArgument, "-1");
  EXPECT_ERROR(domain.empty({0, -1}, int32), InvalidArgument, "-1");
  // Each of these sizes is small once it has overflowed.
  constexpr std::int64_t two_32 = std::int64_t{1} << 32;
  EXPECT_ERROR(domain.empty({two_32, two_32}, uint8), InvalidArgument, "4294967296");
  EXPECT_ERROR(domain.empty({int64_max / 4 + 1}, float64), InvalidArgument);
  EXPECT_ERROR(Tensor(storage, int32, {two_32, two_32}, {0, 0}), InvalidArgument);
  EXPECT_EQ(domain.stats().held.storages, 1U);
}

TEST_F(Tensors, RefuseAViewOutsideTheStorage) {
  EXPECT_ERROR(Tensor(storage, int32, {13}), InvalidArgument, "13", "48");
  EXPECT_ERROR(Tensor(storage, int32, {12}, {}, 4), InvalidArgument, "48");
  EXPECT_ERROR(Tensor(storage, int32, {}, {}, 48), InvalidArgument, "48");
  EXPECT_ERROR(Tensor(storage, int32, {0}, {}, 52), InvalidArgument, "48");
  EXPECT_ERROR(Tensor(storage, int32, {2}, {12}), InvalidArgument, "48");
  EXPECT_ERROR(Tensor(storage, int32, {3}, {-1}, 4), InvalidArgument);
  EXPECT_ERROR(Tensor(storage, int32, {2}, {}, SIZE_MAX - 3), InvalidArgument);
  for (const std::int64_t stride : {int64_max, int64_min, int64_max / 2 + 1, int64_max / 16 + 1}) {
    EXPECT_ERROR(Tensor(storage, int32, {5}, {stride}), InvalidArgument);
    EXPECT_ERROR(Tensor(storage, int32, {2, 2}, {stride, stride}), InvalidArgument);
  }
  EXPECT_ERROR(Tensor(storage, int32, {2}, {}, 2), InvalidArgument, "align");
  EXPECT_ERROR(Tensor(storage, int32, {2, 2}, {1}), InvalidArgument, "strides");
  EXPECT_ERROR(Tensor(Storage(), int32, {0}), InvalidArgument, "null");
}

TEST_F(Tensors, RefuseAnImpossibleViewOfAView) {
  EXPECT_ERROR(grid.slice(2, 0, 1), InvalidArgument, "slice", "2");
  EXPECT_ERROR(grid.slice(0, -1, 1), InvalidArgument, "-1");
  EXPECT_ERROR(grid.slice(0, 2, 1), InvalidArgument);
  EXPECT_ERROR(grid.slice(0, 0, 4), InvalidArgument, "4", "3");
  EXPECT_ERROR(grid.slice(0, 0, 1, 0), InvalidArgument);
  EXPECT_ERROR(grid.select(1, 4), InvalidArgument, "select", "4");
  EXPECT_ERROR(grid.select(1, -1), InvalidArgument, "-1");
  EXPECT_ERROR(grid.transpose(0, 2), InvalidArgument, "transpose");
  EXPECT_ERROR(grid.reshape({5}), InvalidArgument, "reshape", "5");
  EXPECT_ERROR(grid.transpose(0, 1).reshape({12}), InvalidArgument, "contiguous");
  EXPECT_ERROR(grid.transpose(0, 1).view(uint8), InvalidArgument, "contiguous");
  EXPECT_ERROR(grid.reshape({4, 3}).view(int64), InvalidArgument, "int64");
  EXPECT_ERROR(grid.select(0, 0).select(0, 0).view(uint8), InvalidArgument);
}

TEST_F(Tensors, ANullOneIsHarmless) {
  const Tensor null;
  EXPECT_FALSE(null);
  EXPECT_EQ(null.ndim(), 0U);
  EXPECT_EQ(null.nbytes(), 0U);
  EXPECT_EQ(null.data(), nullptr);
  EXPECT_ERROR(null.reshape({}), InvalidArgument);
  EXPECT_ERROR(domain.ticket(null), InvalidArgument, "null");
}

}  // namespace
}  // namespace tensorlease::test
