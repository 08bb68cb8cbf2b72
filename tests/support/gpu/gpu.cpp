// SPDX-License-Identifier: Apache-2.0
// This file implements the helpers of gpu.hpp.
#include "support/gpu/gpu.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <stdexcept>

namespace tensorlease::test::gpu {
namespace {

// Allocating can wait for running kernels, so flags and counters come from rings made beforehand.
constexpr std::size_t ring_size = 4096;

struct Kit {
  CUcontext context = nullptr;
  CUfunction fill = nullptr;
  CUfunction check = nullptr;
  CUfunction sum = nullptr;
  CUfunction hold = nullptr;
  std::uint64_t* flags = nullptr;
  CUdeviceptr checker_counts = 0;
  CUdeviceptr results = 0;
  std::atomic<std::size_t> next_flag = 0;
  std::atomic<std::size_t> next_checker = 0;
  std::atomic<std::size_t> next_result = 0;
};

std::array<Kit, 16> kits;
thread_local CUdevice chosen = 0;

Kit& kit() { return kits.at(chosen); }

template <typename... Args>
void launch(CUfunction kernel, std::size_t threads, CUstream stream, Args... args) {
  const auto width = static_cast<unsigned>(std::clamp<std::size_t>(threads, 1, 256));
  const auto blocks = static_cast<unsigned>(std::clamp<std::size_t>(threads / width, 1, 1024));
  std::array<void*, sizeof...(Args)> parameters{&args...};
  CU(cuLaunchKernel(kernel, blocks, 1, 1, width, 1, 1, 0, stream, parameters.data(), nullptr));
}

void prepare(Kit& kit) {
  CUmodule module = nullptr;
  CU(cuModuleLoadData(&module, kernels_ptx));
  CU(cuModuleGetFunction(&kit.fill, module, "fill"));
  CU(cuModuleGetFunction(&kit.check, module, "check"));
  CU(cuModuleGetFunction(&kit.sum, module, "sum"));
  CU(cuModuleGetFunction(&kit.hold, module, "hold"));
  constexpr std::size_t bytes = ring_size * sizeof(std::uint64_t);
  CU(cuMemHostAlloc(reinterpret_cast<void**>(&kit.flags), bytes,
                    CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
  // Allocate a whole block, so that no test's allocation shares it.
  CU(cuMemAlloc(&kit.checker_counts, std::size_t{2} << 20));
  kit.results = kit.checker_counts + bytes;
  CU(cuMemsetD8Async(kit.checker_counts, 0, bytes, CU_STREAM_PER_THREAD));
  // A kernel's first launch waits for all queued work, so it must not come behind a gate.
  const std::size_t none = 0;
  launch(kit.fill, 1, CU_STREAM_PER_THREAD, kit.results, none, 0U);
  launch(kit.check, 1, CU_STREAM_PER_THREAD, kit.results, none, 0U, kit.results);
  launch(kit.sum, 1, CU_STREAM_PER_THREAD, kit.results, none, kit.results);
  launch(kit.hold, 1, CU_STREAM_PER_THREAD, CUdeviceptr{0}, none);
  CU(cuStreamSynchronize(CU_STREAM_PER_THREAD));
}

CUdeviceptr zeroed_result(CUstream stream) {
  const CUdeviceptr result = kit().results + kit().next_result++ % ring_size * 8;
  CU(cuMemsetD8Async(result, 0, 8, stream));
  return result;
}

void read(void* to, CUdeviceptr from, std::size_t size, CUstream stream) {
  CU(cuMemcpyDtoHAsync(to, from, size, stream));
  CU(cuStreamSynchronize(stream));
}

std::uint64_t read_word(CUdeviceptr from, CUstream stream) {
  std::uint64_t word = 0;
  read(&word, from, sizeof word, stream);
  return word;
}

}  // namespace

std::string describe(CUresult result) {
  const char* name = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "an unknown error";
  return name + (" (" + std::to_string(result) + ")");
}

void require(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) throw std::runtime_error(call + (" gave " + describe(result)));
}

CUcontext use_device(int ordinal) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  CU(cuInit(0));
  CU(cuDeviceGet(&chosen, ordinal));
  const bool first = kit().context == nullptr;
  if (first) CU(cuDevicePrimaryCtxRetain(&kit().context, chosen));
  CU(cuCtxSetCurrent(kit().context));
  if (first) prepare(kit());
  return kit().context;
}

Stream::Stream(unsigned flags) { CU(cuStreamCreate(&stream_, flags)); }

Stream::~Stream() { cuStreamDestroy(stream_); }

bool Stream::idle() const {
  const CUresult result = cuStreamQuery(stream_);
  if (result != CUDA_ERROR_NOT_READY) require(result, "cuStreamQuery");
  return result == CUDA_SUCCESS;
}

void Stream::synchronize() const { CU(cuStreamSynchronize(stream_)); }

Memory::Memory(std::size_t size) { CU(cuMemAlloc(&address_, size)); }

Memory::~Memory() { cuMemFree(address_); }

Segment::Segment(std::size_t chunks, CUmemAllocationHandleType type) : chunks_(chunks) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = type;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, chosen};
  CU(cuMemGetAllocationGranularity(&chunk_size_, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  CU(cuMemAddressReserve(&address_, size(), 0, 0, 0));
  for (std::size_t offset = 0; offset < size(); offset += chunk_size_) {
    CUmemGenericAllocationHandle handle = 0;
    CU(cuMemCreate(&handle, chunk_size_, &properties, 0));
    CU(cuMemMap(address_ + offset, chunk_size_, 0, handle, 0));
    CU(cuMemRelease(handle));
  }
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CU(cuMemSetAccess(address_, size(), &access, 1));
}

Segment::~Segment() {
  cuMemUnmap(address_, size());
  cuMemAddressFree(address_, size());
}

Gate::Gate(CUstream stream) : flag_(kit().flags + kit().next_flag++ % ring_size) {
  std::atomic_ref(*flag_).store(0);
  const std::chrono::nanoseconds limit = std::chrono::minutes(1);
  launch(kit().hold, 1, stream, address(flag_), limit.count());
}

void Gate::open() noexcept { std::atomic_ref(*flag_).store(1); }

Checker::Checker() {
  const std::size_t index = kit().next_checker++;
  if (index >= ring_size) throw std::length_error("too many checkers: reuse one");
  count_ = kit().checker_counts + index * 8;
}

void Checker::check(CUdeviceptr data, std::size_t size, std::uint32_t seed, CUstream stream) const {
  launch(kit().check, size, stream, data, size, seed, count_);
}

std::uint64_t Checker::wrong_bytes(CUstream stream) const { return read_word(count_, stream); }

void fill(CUdeviceptr data, std::size_t size, std::uint32_t seed, CUstream stream) {
  launch(kit().fill, size, stream, data, size, seed);
}

void delay(std::chrono::nanoseconds time, CUstream stream) {
  launch(kit().hold, 1, stream, CUdeviceptr{0}, time.count());
}

bool holds_pattern(CUdeviceptr data, std::size_t size, std::uint32_t seed, CUstream stream) {
  const CUdeviceptr wrong = zeroed_result(stream);
  launch(kit().check, size, stream, data, size, seed, wrong);
  return read_word(wrong, stream) == 0;
}

std::uint64_t sum(CUdeviceptr data, std::size_t size, CUstream stream) {
  const CUdeviceptr total = zeroed_result(stream);
  launch(kit().sum, size, stream, data, size, total);
  return read_word(total, stream);
}

std::vector<std::uint8_t> download(CUdeviceptr data, std::size_t size, CUstream stream) {
  std::vector<std::uint8_t> bytes(size);
  read(bytes.data(), data, size, stream);
  return bytes;
}

}  // namespace tensorlease::test::gpu
