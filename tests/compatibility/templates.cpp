// SPDX-License-Identifier: Apache-2.0
//
// Uses the public templates, macros and inherited constructors, which cpp_surface.py leaves out.
// A program may include its own dlpack.h before or after ours, so this is built in both orders.

// clang-format off
#ifdef DLPACK_COMES_FIRST
#include <dlpack/dlpack.h>
#endif
#include <tensorlease/dlpack.hpp>
#ifndef DLPACK_COMES_FIRST
#include <dlpack/dlpack.h>
#endif
// clang-format on

#include <array>
#include <complex>
#include <cstdint>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#ifndef TENSORLEASE_API
#error "the headers no longer define TENSORLEASE_API"
#endif

namespace {

static_assert(tensorlease::dtype_of<const float>() == tensorlease::float32);
static_assert(tensorlease::dtype_of<bool>() == tensorlease::boolean);
static_assert(tensorlease::dtype_of<std::uint16_t>() == tensorlease::uint16);
static_assert(tensorlease::dtype_of<std::complex<double>>() == tensorlease::complex128);
static_assert(std::is_convertible_v<const std::vector<std::int64_t>&, tensorlease::Dims>);
static_assert(std::is_convertible_v<const std::array<std::int64_t, 2>&, tensorlease::Dims>);
static_assert(std::is_constructible_v<tensorlease::Dims, const std::int64_t*, std::size_t>);

/// The layout of DLPack 1.0's `DLManagedTensorVersioned`, as a program's own copy may declare it.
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

/// Whether a tensor comes back from DLPack with no copy, with and without the stream arguments.
template <typename Managed>
bool comes_back(const tensorlease::Domain& domain) {
  static_assert(std::is_same_v<decltype(&tensorlease::to_dlpack<Managed>),
                               Managed* (*)(tensorlease::Tensor, CUstream_st*)>);
  static_assert(
      std::is_same_v<decltype(&tensorlease::from_dlpack<Managed>),
                     tensorlease::Tensor (*)(const tensorlease::Domain&, Managed*, CUstream_st*)>);
  const tensorlease::cuda::Stream stream = nullptr;
  const tensorlease::Tensor tensor = domain.zeros({2, 3}, tensorlease::float32);
  Managed* first = tensorlease::to_dlpack<Managed>(tensor);
  Managed* second = tensorlease::to_dlpack<Managed>(tensor, stream);
  const float* data = tensor.data<float>();
  const tensorlease::Tensor first_back = tensorlease::from_dlpack(domain, first);
  const tensorlease::Tensor second_back = tensorlease::from_dlpack(domain, second, stream);
  return first_back.data<const float>() == data && second_back.data() == data;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): an exception fails the test
int main() {
  const std::string name = "compatibility-" + std::to_string(std::random_device()());
  const auto domain = tensorlease::Domain::open(name);
  if (comes_back<DLManagedTensor>(domain) && comes_back<Versioned>(domain)) return 0;
  std::fputs("a tensor was copied on its way through DLPack\n", stderr);
  return 1;
}
