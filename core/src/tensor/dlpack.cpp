// SPDX-License-Identifier: Apache-2.0
// Conversions between tensors and `DLTensor`, and the table of lent addresses.
#include <dlpack/dlpack.h>

#include <cstring>

#include "tensorlease/core/member.hpp"
#include "tensorlease/core/shape.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/to_dlpack.hpp"

namespace tensorlease::detail {

static_assert(int{DeviceType::cuda_device} == kDLCUDA);

namespace {

// Returns the lent storages by their first byte; host and device addresses never coincide. The fork
// gate guards the table. It is never destroyed, since a static destructor may call a deleter.
auto& lent_storages() {
  static auto* const table = new std::multimap<const std::byte*, const Storage*>;
  return *table;
}

DeviceType device_type_of(const Tensor& tensor) noexcept {
  return StorageAccess::local(tensor.storage())->device_type;
}

// The caller's struct may come from another `dlpack.h`, so it is copied rather than cast.
DLTensor read_dl_tensor(const void* dl_tensor) noexcept {
  DLTensor tensor{};
  std::memcpy(&tensor, dl_tensor, sizeof tensor);
  return tensor;
}

}  // namespace

LentTensor::LentTensor(Tensor tensor, std::optional<void*> stream) : tensor_(std::move(tensor)) {
  if (!tensor_) throw InvalidArgument("cannot lend a null tensor");
  if (tensor_.storage().on_device()) {
    if (!stream) return;
    const DeviceBackend& backend = device_backend(device_type_of(tensor_));
    backend.use_on(tensor_, *stream);
    backend.hold_for_all_streams(tensor_);
  }
  const std::byte* start = tensor_.storage().data();
  if (start == nullptr) return;
  const ForkGate gate;
  entry_ = lent_storages().emplace(start, &tensor_.storage());
}

LentTensor::~LentTensor() {
  if (!entry_) return;
  const ForkGate gate;
  lent_storages().erase(*entry_);
}

void LentTensor::describe(void* dl_tensor) const {
  const DType dtype = tensor_.dtype();
  // The offset goes into the pointer, because many consumers ignore `byte_offset`.
  DLTensor view{tensor_.data(),
                {kDLCPU, 0},
                static_cast<std::int32_t>(tensor_.ndim()),
                {static_cast<std::uint8_t>(dtype.code), dtype.bits, dtype.lanes},
                const_cast<std::int64_t*>(tensor_.shape().data()),
                const_cast<std::int64_t*>(tensor_.strides().data()),
                0};
  if (tensor_.storage().on_device()) {
    const DeviceType type = device_type_of(tensor_);
    view.device = {static_cast<DLDeviceType>(type), device_backend(type).device_of(tensor_)};
  }
  std::memcpy(dl_tensor, &view, sizeof view);
}

Storage LentTensor::find(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const ForkGate gate;
  auto entry = lent_storages().upper_bound(byte);
  if (entry == lent_storages().begin()) return {};
  const auto& [start, storage] = *--entry;
  return byte == start || std::less{}(byte, start + storage->size()) ? *storage : Storage();
}

Tensor ForeignView::find_lent() const {
  Storage storage = LentTensor::find(data);
  if (!storage) return {};
  const auto offset = static_cast<std::size_t>(data - storage.data());
  Tensor tensor;
  try {
    tensor = {std::move(storage), dtype, shape, strides, offset};
  } catch (const InvalidArgument&) {
    return {};  // The view is misaligned, or only a part of its device memory was shared.
  }
  if (device) device_backend(static_cast<DeviceType>(device_type)).use_on(tensor, stream);
  return tensor;
}

std::span<std::byte> ForeignView::bytes() const {
  const std::uint64_t size = contiguous_bytes(shape, dtype);
  if (size == 0 || strides.empty()) return {data, size};
  const Reach reach = reach_of(shape, strides, dtype);
  return {data + reach.begin, data + reach.end};
}

Tensor ForeignView::over(const Tensor& contents) const {
  return {contents.storage(), dtype, shape, strides,
          contents.byte_offset() + (data - bytes().data())};
}

ForeignView view_of(const void* dl_tensor, void* stream) noexcept {
  const DLTensor tensor = read_dl_tensor(dl_tensor);
  const auto [type, device] = tensor.device;
  const auto ndim = static_cast<std::size_t>(tensor.ndim);
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          {static_cast<DType::Code>(tensor.dtype.code), tensor.dtype.bits, tensor.dtype.lanes},
          Dims(tensor.shape, ndim),
          Dims(tensor.strides, tensor.strides == nullptr ? 0 : ndim),
          type == kDLCPU || type == kDLCUDAHost ? std::nullopt : std::optional(device),
          stream,
          type};
}

void check_dlpack(const void* dl_tensor, std::uint64_t flags) {
  const DLTensor tensor = read_dl_tensor(dl_tensor);
  if (tensor.ndim < 0 || std::cmp_greater(tensor.ndim, Tensor::max_ndim)) {
    throw InvalidArgument(cat("the DLPack tensor has ", tensor.ndim,
                              " dimensions, but the limit is ", Tensor::max_ndim));
  }
  if (tensor.ndim != 0 && tensor.shape == nullptr) {
    throw InvalidArgument("the DLPack tensor has dimensions, but no shape");
  }
  if (tensor.data == nullptr && tensor.byte_offset != 0) {
    throw InvalidArgument("the DLPack tensor has an offset, but no data");
  }
  if ((flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0 && tensor.dtype.bits % 8 != 0) {
    throw InvalidArgument(
        cat("the DLPack tensor pads its elements of ", tensor.dtype.bits,
            " bits to bytes, but only packed ones are supported; view it as uint8"));
  }
}

}  // namespace tensorlease::detail
