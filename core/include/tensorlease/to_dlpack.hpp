// SPDX-License-Identifier: Apache-2.0
// `to_dlpack`, and the parts of the DLPack conversions that need no `Domain`.
//
// This header includes no `dlpack.h`, so that a program can use its own. `DLTensor` has the same
// layout in every version of that header, so the templates pass its address to the library.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "tensorlease/tensor.hpp"

struct CUstream_st;  // NOLINT(readability-identifier-naming): the driver's name

namespace tensorlease {

// This repeats the alias in tensorlease/cuda.hpp. The type is opaque, so it needs no CUDA header.
namespace cuda {
using Stream = CUstream_st*;
}

namespace detail {

/// Holds a tensor whose address another library has been given. While this object exists, `find`
/// recognises the addresses in the tensor's storage.
class TENSORLEASE_API LentTensor {
 public:
  /// A device tensor is made ready for use on `stream`. If `stream` is absent, a device tensor is
  /// only held, and `find` does not recognise it.
  explicit LentTensor(Tensor tensor, std::optional<void*> stream = std::nullopt);
  ~LentTensor();
  LentTensor(const LentTensor&) = delete;
  LentTensor& operator=(const LentTensor&) = delete;

  [[nodiscard]] const Tensor& tensor() const noexcept { return tensor_; }
  /// Fills in a `DLTensor`, whose shape and strides then point into this object.
  void describe(void* dl_tensor) const;
  /// Returns the lent storage that contains `address`, or a null handle.
  [[nodiscard]] static Storage find(const void* address);

 private:
  Tensor tensor_;
  std::optional<std::multimap<const std::byte*, const Storage*>::iterator> entry_;
};

/// Describes the elements of another library's array. It owns nothing.
struct TENSORLEASE_API ForeignView {
  /// Returns a tensor over the same memory if that memory is lent, and otherwise a null tensor.
  [[nodiscard]] Tensor find_lent() const;
  /// Returns the bytes from the lowest element to the highest.
  [[nodiscard]] std::span<std::byte> bytes() const;
  /// Returns a view with this layout of `contents`, which shares or copies `bytes()`.
  [[nodiscard]] Tensor over(const Tensor& contents) const;

  std::byte* data;
  DType dtype;
  Dims shape;
  Dims strides;               ///< The strides are empty if the view is row-major.
  std::optional<int> device;  ///< The device's number is absent for host memory.
  void* stream;
  int device_type;  ///< This `DLDeviceType` matters only if there is a `device`.
};

/// Returns the view that a `DLTensor` describes, on any type of device.
TENSORLEASE_API ForeignView view_of(const void* dl_tensor, void* stream) noexcept;

/// Throws `InvalidArgument` for a `DLTensor` whose elements `view_of` would describe wrongly.
/// `flags` are those of its `DLManagedTensorVersioned`.
TENSORLEASE_API void check_dlpack(const void* dl_tensor, std::uint64_t flags = 0);

template <typename Managed>
concept VersionedDLPack = requires(Managed managed) {
  managed.version;
};

/// Calls the deleter of a DLPack tensor.
struct DLPackDeleter {
  template <typename Managed>
  void operator()(Managed* managed) const noexcept {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
};

}  // namespace detail

/// Lends `tensor` to another library, with no copy. `Managed` is the program's `DLManagedTensor` or
/// `DLManagedTensorVersioned`. The storage is held until the result's `deleter` is called, once, on
/// any thread. Throws `InvalidArgument` for a null tensor.
///
/// A GPU tensor is ready for use on `stream`, as after `cuda::use_on`, and is held until the work
/// on every stream is done, as after `cuda::hold_for_all_streams`.
template <typename Managed>
[[nodiscard]] Managed* to_dlpack(Tensor tensor, cuda::Stream stream = nullptr) {
  struct Lent {
    Lent(Tensor&& lent, void* on) : loan(std::move(lent), on) {}
    detail::LentTensor loan;
    Managed managed{};
  };
  auto lent = std::make_unique<Lent>(std::move(tensor), stream);
  Managed& managed = lent->managed;
  if constexpr (detail::VersionedDLPack<Managed>) managed.version = {1, 1};
  lent->loan.describe(&managed.dl_tensor);
  managed.deleter = [](Managed* self) { delete static_cast<Lent*>(self->manager_ctx); };
  managed.manager_ctx = lent.release();
  return &managed;
}

}  // namespace tensorlease
