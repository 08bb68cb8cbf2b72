// SPDX-License-Identifier: Apache-2.0
// Tensors on NVIDIA GPUs. They travel in the same messages, queues and tickets as host tensors.
//
// Each process names the streams on which it uses a tensor: when it makes the tensor, or with
// `use_on`. Those streams start after the work of earlier senders. A send is ordered after the work
// that those streams have queued by then. Dropping the last handle releases the storage only once
// the streams have finished the work that was queued before the drop. No call waits for the GPU
// unless its comment says so.
//
// Every call is thread-safe, and uses the device's primary context. A device is numbered as the
// calling process's driver numbers it. Without a driver, in a build without CUDA, or in a child
// forked after CUDA was initialised, calls throw `DeviceError`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tensorlease/domain.hpp"
#include "tensorlease/error.hpp"
#include "tensorlease/export.hpp"
#include "tensorlease/message.hpp"
#include "tensorlease/tensor.hpp"

struct CUstream_st;  // NOLINT(readability-identifier-naming): the driver's name

namespace tensorlease::cuda {

/// A `cudaStream_t` or `CUstream` of the tensor's device. Null is the legacy default stream. A
/// stream must outlive this process's handles to the tensors for which it was named.
using Stream = CUstream_st*;

struct DeviceInfo {
  std::string name;
  std::string uuid;  ///< The UUID as `nvidia-smi -L` prints it. It is the same in every process.
  std::uint64_t total_bytes = 0;
  bool pool_outlives_producer = false;  ///< Whether the device can share memory by descriptor.
};

struct DriverInfo {
  int version = 0;  ///< For example, 12040 stands for CUDA 12.4.
  std::vector<DeviceInfo> devices;
};

/// Returns how many devices this process may use, which is 0 without a driver or in a build without
/// CUDA. This call does not initialise CUDA, so children that are forked later can still use CUDA.
[[nodiscard]] TENSORLEASE_API int device_count();
/// Initialises CUDA and describes the driver, or throws `DeviceError` with the reason why it
/// cannot.
[[nodiscard]] TENSORLEASE_API DriverInfo driver_info();
/// Returns the device of a tensor whose storage is `on_device()`. Throws `DeviceError` if this
/// process cannot see that device.
[[nodiscard]] TENSORLEASE_API int device_of(const Tensor& tensor);

/// Allocates an uninitialised tensor from this process's pool, for use on `stream`. The memory
/// outlives this process. Throws `OutOfMemory` if there is no room even after collecting limbo.
[[nodiscard]] TENSORLEASE_API Tensor empty(const Domain& domain, Dims shape, DType dtype,
                                           int device = 0, Stream stream = nullptr);

/// What destroying a keep-alive may do to the block that its memory lies in.
enum class Owner : std::uint8_t {
  /// Destroying the keep-alive may free the block. So the block's last keep-alive also waits until
  /// every other process has closed the block.
  frees,
  /// Destroying the keep-alive only returns the memory to a caching allocator, such as PyTorch's,
  /// so it need not wait for other processes to close the block. Call `collect` before the
  /// allocator gives blocks back to the driver.
  caches,
};

/// Shares device memory that other code allocated, as `size` elements of uint8, for use on
/// `stream`. `keep_alive` is destroyed, on any thread but under no lock, once every holder has
/// released the storage or died. Memory inside a pool tensor or a received tensor that this process
/// holds gives a view of that storage, so mind the result's `byte_offset()`. Throws `NotExportable`
/// if memory of this kind cannot be shared.
[[nodiscard]] TENSORLEASE_API Tensor share(const Domain& domain, void* data, std::size_t size,
                                           Stream stream, std::shared_ptr<void> keep_alive,
                                           Owner owner = Owner::frees);

/// Queues on `stream` a copy of a tensor, from the host or `device`, into the pool, with the same
/// strides. A host tensor is read straight from shared memory, and is held until the copy is done.
/// If the driver cannot pin that memory, it stages the copy, which may wait for `stream`.
[[nodiscard]] TENSORLEASE_API Tensor copy(const Domain& domain, const Tensor& tensor,
                                          int device = 0, Stream stream = nullptr);
/// Queues on `stream` a copy of `size` bytes, from any address that CUDA can read, into a uint8
/// tensor in the pool. The bytes must stay valid until `stream` has passed the copy.
[[nodiscard]] TENSORLEASE_API Tensor copy(const Domain& domain, const void* data, std::size_t size,
                                          int device = 0, Stream stream = nullptr);
/// Copies a device tensor to the host, with the same strides, and waits for `stream`.
[[nodiscard]] TENSORLEASE_API Tensor to_host(const Domain& domain, const Tensor& tensor,
                                             Stream stream = nullptr);

/// Names a stream for a device tensor, orders it after the work of the tensor's senders, and
/// returns `tensor.data()`. Call this after each receive. `Tensor::data` does the same for the
/// stream that was named last, or else for the default stream.
///
/// The first use maps the memory, and throws `ProducerGone`, `DeviceError` or `TimeoutError` if it
/// cannot. The tensor is still held then, and can be forwarded or tried again.
TENSORLEASE_API void* use_on(const Tensor& tensor, Stream stream);
/// Calls `use_on` for each device tensor of a message.
TENSORLEASE_API void use_on(const Message& message, Stream stream);
/// Makes the hold on a device tensor, or on a pinned host tensor, last until the device has
/// finished all the work that this process had queued when the last handle was dropped. Call this
/// before handing the tensor to code that may use it on streams which were not named. It orders no
/// stream. For a host tensor it covers every device in use. The last drop invalidates every CUDA
/// graph capture that has no `CaptureGuard`.
TENSORLEASE_API void hold_for_all_streams(const Tensor& tensor);

/// Returns a page-locked address of a host tensor's element zero, for asynchronous copies on
/// `stream`. The address differs from `tensor.data()`, but is the same memory, and is valid while
/// the tensor is held.
[[nodiscard]] TENSORLEASE_API void* pin(const Tensor& tensor, int device = 0,
                                        Stream stream = nullptr);

/// Returns an event: a device tensor with no elements, which stands for the work now queued on
/// `stream`. Send it like any tensor, and wait for it with `use_on` or `wait`.
[[nodiscard]] TENSORLEASE_API Tensor record_event(const Domain& domain, int device = 0,
                                                  Stream stream = nullptr);
/// Blocks until the work of a device tensor's senders is done, or returns false after `timeout`.
/// Throws `ProducerGone` if a sender died first, so that the elements cannot be trusted.
[[nodiscard]] TENSORLEASE_API bool wait(const Tensor& tensor, Timeout timeout = default_timeout);

/// Gives back all that is idle: destroys the keep-alives that nobody needs, frees the pool's empty
/// blocks, closes imports and unpins host memory. Closing and unpinning wait for the GPU. The call
/// waits up to `timeout` for other processes to close idle blocks, and for this process's streams
/// to pass dropped tensors, and returns false if they have not done so by then.
TENSORLEASE_API bool collect(const Domain& domain, Timeout timeout = std::chrono::seconds(1));

/// Keep a guard alive around each CUDA graph capture during which any thread may drop or use a
/// tensor. Dropped tensors are then released after the last guard is gone, `use_on` waits on the
/// host instead of on a capturing stream, and a send from such a stream throws `InvalidArgument`.
///
/// The constructor waits for a close that is under way in the background. It does not initialise
/// CUDA, and any thread may destroy the guard.
class TENSORLEASE_API CaptureGuard {
 public:
  CaptureGuard();
  ~CaptureGuard();
  CaptureGuard(const CaptureGuard&) = delete;
  CaptureGuard& operator=(const CaptureGuard&) = delete;
};

}  // namespace tensorlease::cuda
