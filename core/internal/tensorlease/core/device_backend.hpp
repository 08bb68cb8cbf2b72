// SPDX-License-Identifier: Apache-2.0
// The interface through which core reaches devices. A higher layer, such as cuda/, implements it.
//
// A device storage is an ordinary storage whose extent has the backend's description of the device
// memory instead of the bytes. So holds, queues, tickets and repair treat it like a host storage,
// and a process needs no backend to pass it on.
//
// To add a backend, add its `DeviceType`, implement `DeviceBackend`, and register the backend when
// the library is loaded. The backend makes its storages with `Member::allocate_on_device`.
#pragma once

#include "tensorlease/core/holds.hpp"
#include "tensorlease/tensor.hpp"

namespace tensorlease::detail {

class Member;
struct LocalHold;

/// The operations on one type of device that core and ipc need. A stream is the backend's own
/// handle, and a null stream is its default stream. Every method must be thread-safe.
class DeviceBackend {
 public:
  /// Returns the address of a device storage in this process. The first call maps the memory.
  virtual std::byte* data(LocalHold& local) const = 0;
  /// Returns the number that this process has for the tensor's device.
  [[nodiscard]] virtual int device_of(const Tensor& tensor) const = 0;
  /// Makes `stream` wait for the work that the tensor's senders have queued on it.
  virtual void use_on(const Tensor& tensor, void* stream) const = 0;
  /// Keeps the tensor's hold, after its last handle is gone, until all the work that this process
  /// has queued on the device by then is done.
  virtual void hold_for_all_streams(const Tensor& tensor) const = 0;
  /// Copies device memory into a new uint8 tensor on the same device, after the work on `stream`,
  /// and waits for the copy.
  virtual Tensor copy(Member& member, std::span<const std::byte> bytes, int device,
                      void* stream) const = 0;
  /// Returns whether a member's death has made a device storage unusable. This needs no device.
  [[nodiscard]] virtual bool is_lost(const LocalHold& /*local*/) const noexcept { return false; }
  /// Releases the member's pins on chunks that no stream uses, so that they can be given back.
  virtual void unpin_idle(Member& /*member*/) const {}

 protected:
  ~DeviceBackend() = default;
};

/// Registers the backend for a type of device. Call this before other threads use the library. The
/// backend must never be destroyed.
void register_device_backend(DeviceType type, const DeviceBackend& backend) noexcept;
bool has_device_backend(DeviceType type) noexcept;
/// Throws `DeviceError` if no backend is registered for the type.
const DeviceBackend& device_backend(DeviceType type);

/// The base of the state that a backend keeps for each member; see `Member::device_state`.
class DeviceState {};

/// The state that a backend keeps beside a hold while this process's streams may be using the
/// storage. A forked child never touches a `DeviceUse` that it inherits.
class DeviceUse {
 public:
  /// Makes the storage's next receiver wait for the work that is queued on the storage so far.
  virtual void fence_writes() = 0;
  /// Is called when the last handle is gone. It releases `hold` once the streams have finished with
  /// the storage, and then destroys this object.
  virtual void release_later(Hold hold) noexcept = 0;

 protected:
  ~DeviceUse() = default;
};

/// Keeps a chunk's pages from being punched until the returned hold is released or the caller dies.
/// A device that has pinned the pages needs this. The caller must hold a storage in the chunk.
Hold pin_chunk(const Context& context, std::uint32_t chunk);

}  // namespace tensorlease::detail
