// SPDX-License-Identifier: Apache-2.0
// The public calls of tensorlease/cuda.hpp, which check their arguments and go to the runtime.
#include "tensorlease/cuda.hpp"

#include "backend.hpp"
#include "driver/captures.hpp"
#include "ordering/context_events.hpp"
#include "runtime.hpp"
#include "tensorlease/core/guard.hpp"
#include "tensorlease/core/shape.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease {

using namespace detail;

namespace {

Runtime& runtime_of(const Domain& domain) { return Runtime::of(DomainState::of(domain).member()); }

enum class Place : std::uint8_t { host, device, either };

LocalHold& local_of(const Tensor& tensor, Place place) {
  if (!tensor) throw InvalidArgument("the tensor is null");
  const bool on_device = tensor.storage().on_device();
  if (place == Place::device && !on_device) throw InvalidArgument("the tensor is on the host");
  if (place == Place::host && on_device) throw InvalidArgument("the tensor is on a GPU");
  LocalHold& local = unguarded(*StorageAccess::local(tensor.storage()));
  if (on_device && local.device_type != cuda_device)
    throw InvalidArgument("the tensor is not CUDA's");
  return local;
}

DeviceHold& hold_of(const Tensor& tensor, Place place) {
  return DeviceHold::of(local_of(tensor, place));
}

// Returns the range of bytes that a tensor touches, relative to its element zero.
Reach reach_of(const Tensor& tensor) {
  if (tensor.numel() == 0) return {0, 0};
  return detail::reach_of(tensor.shape(), tensor.strides(), tensor.dtype());
}

// Returns a tensor with the layout of `tensor`, over a storage that has just the bytes it touches.
Tensor view_like(const Tensor& tensor, Storage storage) {
  return {std::move(storage), tensor.dtype(), tensor.shape(), tensor.strides(),
          static_cast<std::size_t>(-reach_of(tensor).begin)};
}

Tensor bytes_of(Storage storage, std::size_t size, std::size_t offset = 0) {
  return {std::move(storage), uint8, {static_cast<std::int64_t>(size)}, {}, offset};
}

Storage copy_to_pool(const Domain& domain, const Gpu& gpu, const void* data, std::size_t size,
                     CUstream stream) {
  Storage storage = runtime_of(domain).allocate(gpu, size, stream);
  if (size == 0) return storage;
  const ContextGuard guard(gpu);
  const std::byte* target = DeviceHold::of(*StorageAccess::local(storage)).use_on(stream);
  driver().copy_async(address_of(target), address_of(data), size, stream);
  return storage;
}

// Copies into a host storage, and waits for `stream`.
void download(const Domain& domain, const Gpu& gpu, const std::byte* data, const Storage& target,
              CUstream stream) {
  // Below this size, the driver's staging costs less than keeping a whole chunk pinned.
  constexpr std::size_t min_pinned_size = 64 << 10;
  const auto pinned = target.size() < min_pinned_size
                          ? nullptr
                          : runtime_of(domain).pins.try_pin(gpu, target.data(), target.size());
  const ContextGuard guard(gpu);
  driver().copy_async(address_of(pinned ? pinned->on_host(target.data()) : target.data()),
                      address_of(data), target.size(), stream);
  // The target must not be reused while the copy may be pending, so a passing error gets a retry.
  if (driver().synchronize_stream.attempt(stream) != CUDA_SUCCESS)
    driver().synchronize_stream(stream);
}

// Does what `with_context` does, for an operation that may wait with this layer's locks held.
template <typename Describe, typename Operation>
auto gpu_call(Describe describe, Operation operation) {
  const Uninterruptible takes_locks;
  return with_context(describe, operation);
}

}  // namespace

std::byte* detail::cuda_data(LocalHold& local) {
  return gpu_call(cannot("use a GPU tensor"),
                  [&] { return DeviceHold::of(local).use_on(std::nullopt); });
}

bool detail::cuda_is_lost(const LocalHold& local) noexcept {
  const Member& member = *local.member;
  auto& record = record_at<DeviceStorageRecord>(member.region(), local.hold.slot);
  fail_if_sender_died(member, record.fence, record.fence.latest.load());
  const ImportMethod method = record.block.method;
  const bool needs_exporter = method != ImportMethod::none && method != ImportMethod::fd_store;
  return record.fence.failed.load() != 0 ||
         (needs_exporter && reap_if_dead(member.region(), record.block.exporter));
}

cuda::DriverInfo cuda::driver_info() {
  return gpu_call(cannot("use CUDA"), [] {
    DriverInfo info{driver().version, {}};
    for (const Gpu& gpu : gpus()) {
      std::array<char, 256> name{};
      std::size_t total = 0;
      driver().get_device_name(name.data(), int{name.size() - 1}, gpu.device);
      driver().get_total_memory(&total, gpu.device);
      info.devices.push_back({name.data(), format_uuid(gpu.uuid), total, gpu.supports_vmm_sharing});
    }
    return info;
  });
}

int cuda::device_of(const Tensor& tensor) {
  return gpu_call(cannot("find a tensor's GPU"), [&] {
    const LocalHold& local = local_of(tensor, Place::device);
    local.check_not_inherited();
    return gpu_with(record_at<DeviceStorageRecord>(local.member->region(), local.hold.slot).device)
        .ordinal;
  });
}

Tensor cuda::empty(const Domain& domain, Dims shape, DType dtype, int device, Stream stream) {
  return gpu_call(cannot("make a GPU tensor"), [&] {
    const std::uint64_t size = contiguous_bytes(shape, dtype);
    return Tensor(runtime_of(domain).allocate(gpu_at(device), size, stream), dtype, shape);
  });
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the caller's reference must end here
Tensor cuda::share(const Domain& domain, void* data, std::size_t size, Stream stream,
                   std::shared_ptr<void> keep_alive, Owner owner) {
  const auto describe = [size] { return cat("cannot share ", size, " bytes of GPU memory"); };
  return gpu_call(describe, [&] {
    if (data == nullptr || size == 0) {
      throw InvalidArgument("the pointer is null or the size 0; use cuda::empty for no elements");
    }
    try {
      auto [storage, offset] =
          runtime_of(domain).share(address_of(data), size, stream, keep_alive, owner);
      return bytes_of(std::move(storage), size, offset);
    } catch (const NotExportable& error) {
      throw NotExportable(cat(error.what(), "; cuda::copy makes a copy that can be shared"));
    }
  });
}

Tensor cuda::copy(const Domain& domain, const Tensor& tensor, int device, Stream stream) {
  return gpu_call(cannot("copy a tensor to a GPU"), [&] {
    DeviceHold& source = hold_of(tensor, Place::either);
    const Gpu& gpu = gpu_at(device);
    const bool on_device = tensor.storage().on_device();
    if (on_device && device_of(tensor) != device) {
      throw InvalidArgument(cat("it is on device ", device_of(tensor), ", not ", device,
                                "; go through cuda::to_host"));
    }
    const std::byte* data = on_device ? source.use_on(stream)
                                      : source.pin(gpu, stream, DeviceHold::Pinning::if_possible);
    const Reach reach = reach_of(tensor);
    return view_like(tensor, copy_to_pool(domain, gpu, data + tensor.byte_offset() + reach.begin,
                                          reach.end - reach.begin, stream));
  });
}

Tensor cuda::copy(const Domain& domain, const void* data, std::size_t size, int device,
                  Stream stream) {
  return gpu_call([size] { return cat("cannot copy ", size, " bytes to a GPU"); },
                  [&] {
                    if (data == nullptr && size != 0) throw InvalidArgument("the pointer is null");
                    return bytes_of(copy_to_pool(domain, gpu_at(device), data, size, stream), size);
                  });
}

Tensor cuda::to_host(const Domain& domain, const Tensor& tensor, Stream stream) {
  return gpu_call(cannot("copy a tensor to the host"), [&] {
    DeviceHold& source = hold_of(tensor, Place::device);
    const std::byte* data = source.use_on(stream);
    const Reach reach = reach_of(tensor);
    Storage storage = domain.allocate(reach.end - reach.begin);
    if (storage.size() != 0) {
      download(domain, gpu_at(device_of(tensor)), data + tensor.byte_offset() + reach.begin,
               storage, stream);
      // Check the fence again, since a sender may have died while the stream waited for it.
      source.use_on(stream);
    }
    return view_like(tensor, std::move(storage));
  });
}

void* cuda::use_on(const Tensor& tensor, Stream stream) {
  return gpu_call(cannot("use a GPU tensor"), [&] {
    return hold_of(tensor, Place::device).use_on(stream) + tensor.byte_offset();
  });
}

void cuda::use_on(const Message& message, Stream stream) {
  for (const Message::Entry& entry : message) {
    if (!entry.tensor.storage().on_device()) continue;
    gpu_call(cannot("use GPU tensor", entry.name),
             [&] { hold_of(entry.tensor, Place::device).use_on(stream); });
  }
}

void cuda::hold_for_all_streams(const Tensor& tensor) {
  gpu_call(cannot("hold a tensor for all streams"),
           [&] { hold_of(tensor, Place::either).hold_for_all_streams(); });
}

void* cuda::pin(const Tensor& tensor, int device, Stream stream) {
  return gpu_call(cannot("pin a tensor"), [&] {
    return hold_of(tensor, Place::host).pin(gpu_at(device), stream, DeviceHold::Pinning::required) +
           tensor.byte_offset();
  });
}

Tensor cuda::record_event(const Domain& domain, int device, Stream stream) {
  return gpu_call(cannot("record an event"), [&] {
    Tensor event = bytes_of(runtime_of(domain).allocate(gpu_at(device), 0, stream), 0);
    hold_of(event, Place::device).record();
    return event;
  });
}

bool cuda::wait(const Tensor& tensor, Timeout timeout) {
  return with_context(cannot("wait for a GPU tensor"),
                      [&] { return hold_of(tensor, Place::device).wait(timeout); });
}

bool cuda::collect(const Domain& domain, Timeout timeout) {
  if (DomainState::of(domain).member().device_state<Runtime>() == nullptr ||
      is_forked_from_cuda()) {
    return true;
  }
  return with_context(cannot("collect GPU memory"),
                      [&] { return runtime_of(domain).collect(timeout); });
}

void detail::cuda_unpin_idle(Member& member) {
  auto* runtime = member.device_state<Runtime>();
  if (runtime != nullptr && !is_forked_from_cuda()) runtime->pins.evict_idle();
}

cuda::CaptureGuard::CaptureGuard() { announce_capture(); }

cuda::CaptureGuard::~CaptureGuard() {
  withdraw_capture();
  ContextEvents::catch_up();
}

}  // namespace tensorlease
