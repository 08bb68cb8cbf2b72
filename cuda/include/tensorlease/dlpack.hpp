// SPDX-License-Identifier: Apache-2.0
// Conversions to and from DLPack. They are templates over the structs of whichever `dlpack.h` the
// program already uses: `DLManagedTensor`, or from version 1.0 also `DLManagedTensorVersioned`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "tensorlease/cuda.hpp"
#include "tensorlease/domain.hpp"
#include "tensorlease/error.hpp"
#include "tensorlease/export.hpp"
#include "tensorlease/tensor.hpp"

namespace tensorlease {

namespace detail {

/// Holds a tensor whose address another library has, and meanwhile recognises that address.
class TENSORLEASE_API LentTensor {
 public:
  /// A GPU tensor is lent for use on `stream`. Without one, it is only held.
  explicit LentTensor(Tensor tensor, std::optional<cuda::Stream> stream = std::nullopt);
  ~LentTensor();
  LentTensor(const LentTensor&) = delete;
  LentTensor& operator=(const LentTensor&) = delete;

  [[nodiscard]] const Tensor& tensor() const noexcept { return tensor_; }
  /// The storage on loan in which `address` lies, or null.
  [[nodiscard]] static Storage find(const void* address);

 private:
  Tensor tensor_;
  std::optional<std::multimap<const std::byte*, const Storage*>::iterator> entry_;
};

inline constexpr int dl_cpu = 1;
inline constexpr int dl_cuda = 2;
inline constexpr int dl_cuda_host = 3;

/// Another library's elements.
struct TENSORLEASE_API ForeignView {
  /// A view of the same memory if it is on loan, else null.
  [[nodiscard]] Tensor find_lent() const;
  /// The same memory, which must be on a GPU, as `cuda::share` shares it.
  [[nodiscard]] Tensor share(const Domain& domain, std::shared_ptr<void> keep_alive,
                             cuda::Owner owner) const;
  /// A copy on the same device, which is complete when this returns.
  [[nodiscard]] Tensor copy(const Domain& domain) const;

  std::byte* data;
  DType dtype;
  Dims shape;
  Dims strides;  ///< empty if row-major
  std::optional<int> device;
  cuda::Stream stream;
};

/// Nothing unless it is host or CUDA memory.
template <typename DLTensorType>
std::optional<ForeignView> view_of(const DLTensorType& tensor, cuda::Stream stream) noexcept {
  const int kind = tensor.device.device_type;
  if (kind != dl_cpu && kind != dl_cuda && kind != dl_cuda_host) return std::nullopt;
  const auto ndim = static_cast<std::size_t>(tensor.ndim);
  return ForeignView{
      static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
      {static_cast<DType::Code>(tensor.dtype.code), tensor.dtype.bits, tensor.dtype.lanes},
      Dims(tensor.shape, ndim),
      Dims(tensor.strides, tensor.strides == nullptr ? 0 : ndim),
      kind == dl_cuda ? std::optional<int>(tensor.device.device_id) : std::nullopt,
      stream};
}

template <typename Managed>
concept VersionedDLPack = requires(Managed managed) {
  managed.version;
};

/// Throws `InvalidArgument` for a DLPack tensor whose elements `view_of` would describe wrongly.
template <typename Managed>
void check_dlpack(const Managed& managed) {
  const auto& tensor = managed.dl_tensor;
  if (tensor.ndim < 0 || std::cmp_greater(tensor.ndim, Tensor::max_ndim)) {
    throw InvalidArgument("the DLPack tensor has " + std::to_string(tensor.ndim) +
                          " dimensions, but the limit is " + std::to_string(Tensor::max_ndim));
  }
  if (tensor.ndim != 0 && tensor.shape == nullptr) {
    throw InvalidArgument("the DLPack tensor has dimensions, but no shape");
  }
  if (tensor.data == nullptr && tensor.byte_offset != 0) {
    throw InvalidArgument("the DLPack tensor has an offset, but no data");
  }
  if constexpr (VersionedDLPack<Managed>) {
    constexpr std::uint64_t is_padded = 4;
    if ((managed.flags & is_padded) != 0 && tensor.dtype.bits % 8 != 0) {
      throw InvalidArgument("the DLPack tensor pads its elements of " +
                            std::to_string(tensor.dtype.bits) +
                            " bits to bytes, but only packed ones are supported; view it as uint8");
    }
  }
}

/// Calls the deleter of a DLPack tensor.
struct DLPackDeleter {
  template <typename Managed>
  void operator()(Managed* managed) const noexcept {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
};

}  // namespace detail

/// Lends `tensor` to another library, with no copy. The storage is held until the result's
/// `deleter` is called, once, on any thread. Throws `InvalidArgument` for a null tensor.
///
/// A GPU tensor is ready for use on `stream`, as after `cuda::use_on`, and is held until the work
/// on any stream is done, as after `cuda::hold_for_all_streams`.
template <typename Managed>
[[nodiscard]] Managed* to_dlpack(Tensor tensor, cuda::Stream stream = nullptr) {
  struct Lent {
    Lent(Tensor&& lent, cuda::Stream on) : loan(std::move(lent), on) {}
    detail::LentTensor loan;
    Managed managed{};
  };
  auto lent = std::make_unique<Lent>(std::move(tensor), stream);
  const Tensor& held = lent->loan.tensor();
  Managed& managed = lent->managed;
  if constexpr (detail::VersionedDLPack<Managed>) managed.version = {1, 1};

  auto& view = managed.dl_tensor;
  const bool on_device = held.storage().on_device();
  // The offset goes into the pointer, because many consumers ignore `byte_offset`.
  view.data = held.data();
  view.device = {
      static_cast<decltype(view.device.device_type)>(on_device ? detail::dl_cuda : detail::dl_cpu),
      on_device ? cuda::device_of(held) : 0};
  view.ndim = static_cast<std::int32_t>(held.ndim());
  view.dtype = {static_cast<std::uint8_t>(held.dtype().code), held.dtype().bits,
                held.dtype().lanes};
  view.shape = const_cast<std::int64_t*>(held.shape().data());
  view.strides = const_cast<std::int64_t*>(held.strides().data());
  managed.deleter = [](Managed* self) { delete static_cast<Lent*>(self->manager_ctx); };
  managed.manager_ctx = lent.release();
  return &managed;
}

/// A tensor in `domain` with the elements of `managed`, whose deleter this calls even if it throws.
/// Memory that `to_dlpack` lent from `domain`, or any view of it, is not copied. Other memory is
/// copied once, on its own device: on a GPU after the work on `stream`, which this then waits for.
/// Throws `InvalidArgument` unless it is host or CUDA memory, or if it pads elements narrower than
/// a byte, and otherwise as the copy does.
template <typename Managed>
[[nodiscard]] Tensor from_dlpack(const Domain& domain, Managed* managed,
                                 cuda::Stream stream = nullptr) {
  if (managed == nullptr) throw InvalidArgument("cannot import a null DLPack tensor");
  const std::unique_ptr<Managed, detail::DLPackDeleter> owner(managed);
  if constexpr (detail::VersionedDLPack<Managed>) {
    if (managed->version.major != 1) {
      throw InvalidArgument("cannot import a tensor of DLPack version " +
                            std::to_string(managed->version.major) + ": only 1 is known");
    }
  }
  detail::check_dlpack(*managed);
  const std::optional<detail::ForeignView> view = detail::view_of(managed->dl_tensor, stream);
  if (!view) {
    throw InvalidArgument("cannot import a DLPack tensor of device type " +
                          std::to_string(managed->dl_tensor.device.device_type));
  }
  const Tensor lent = view->find_lent();
  return lent && Domain::of(lent.storage()) == domain ? lent : view->copy(domain);
}

}  // namespace tensorlease
