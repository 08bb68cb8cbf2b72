// SPDX-License-Identifier: Apache-2.0
// This file provides GPU work for tests, probes and benchmarks. It uses only the driver API, so it
// works alike on the simulation and on hardware. Call `use_device` first. Every function throws on
// failure.
//
// A process that has used CUDA cannot pass it on to a fork: use `Child::exec`, or fork first.
#pragma once

#include <cuda.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "support/gpu/kernels.hpp"

#if CUDA_VERSION < 13000
#define cuDeviceGetUuid cuDeviceGetUuid_v2  // NOLINT(readability-identifier-naming)
#endif

namespace tensorlease::test::gpu {

/// Returns a text such as "CUDA_ERROR_NOT_READY (600)".
std::string describe(CUresult result);
/// Throws `std::runtime_error` unless `result` is success.
void require(CUresult result, const char* call);

/// Initialises CUDA, and makes the device's primary context current on this thread. The first use
/// of a device loads the kernels and allocates, so count calls and objects only afterwards.
CUcontext use_device(int ordinal = 0);

/// A stream in the current context.
class Stream {
 public:
  explicit Stream(unsigned flags = CU_STREAM_NON_BLOCKING);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  [[nodiscard]] CUstream get() const noexcept { return stream_; }
  [[nodiscard]] bool idle() const;
  void synchronize() const;

 private:
  CUstream stream_ = nullptr;
};

/// A block from cuMemAlloc, as a caching allocator has.
class Memory {
 public:
  explicit Memory(std::size_t size);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  [[nodiscard]] CUdeviceptr get() const noexcept { return address_; }

 private:
  CUdeviceptr address_ = 0;
};

/// VMM chunks of the smallest size, mapped side by side like an expandable segment.
class Segment {
 public:
  explicit Segment(std::size_t chunks,
                   CUmemAllocationHandleType type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] CUdeviceptr get() const noexcept { return address_; }
  [[nodiscard]] std::size_t chunk_size() const noexcept { return chunk_size_; }
  [[nodiscard]] std::size_t size() const noexcept { return chunks_ * chunk_size_; }

 private:
  CUdeviceptr address_ = 0;
  std::size_t chunk_size_ = 0;
  std::size_t chunks_;
};

/// Holds up the work that is queued on a stream after the gate, until the gate is opened or
/// destroyed, or for a minute at most. On hardware, freeing or closing memory may wait for a gate.
class Gate {
 public:
  explicit Gate(CUstream stream);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { open(); }

  void open() noexcept;

 private:
  std::uint64_t* flag_;
};

/// Compares device memory with the pattern, in stream order and without blocking.
class Checker {
 public:
  Checker();

  void check(CUdeviceptr data, std::size_t size, std::uint32_t seed, CUstream stream) const;
  /// Waits for `stream`, and returns how many bytes have differed in all the checks so far.
  [[nodiscard]] std::uint64_t wrong_bytes(CUstream stream) const;

 private:
  CUdeviceptr count_;
};

/// Queues a kernel that writes `pattern(seed, i)` to each byte.
void fill(CUdeviceptr data, std::size_t size, std::uint32_t seed, CUstream stream);
/// Queues a kernel that runs for `time`.
void delay(std::chrono::nanoseconds time, CUstream stream);

// The next functions wait for `stream`, and for no other stream.
[[nodiscard]] bool holds_pattern(CUdeviceptr data, std::size_t size, std::uint32_t seed,
                                 CUstream stream);
[[nodiscard]] std::uint64_t sum(CUdeviceptr data, std::size_t size, CUstream stream);
[[nodiscard]] std::vector<std::uint8_t> download(CUdeviceptr data, std::size_t size,
                                                 CUstream stream);

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
inline void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace tensorlease::test::gpu

/// Makes a driver call that must succeed.
#define CU(...) ::tensorlease::test::gpu::require((__VA_ARGS__), #__VA_ARGS__)
