// SPDX-License-Identifier: Apache-2.0
// `from_dlpack`, which brings another library's array into a domain.
#pragma once

#include "tensorlease/domain.hpp"
#include "tensorlease/error.hpp"
#include "tensorlease/to_dlpack.hpp"

namespace tensorlease {

namespace detail {

/// Copies the elements into `domain`, on their own device, and waits for the copy.
TENSORLEASE_API Tensor copy_view(const Domain& domain, const ForeignView& view);
/// Does the part of `from_dlpack` that does not depend on the program's `dlpack.h`.
TENSORLEASE_API Tensor import_view(const Domain& domain, const ForeignView& view);

}  // namespace detail

/// Returns a tensor in `domain` with the elements of `managed`, which is the program's
/// `DLManagedTensor` or `DLManagedTensorVersioned`. Calls its deleter, even when throwing.
///
/// Memory that `to_dlpack` lent from `domain`, or any view of that memory, is not copied. Other
/// memory is copied once, on its own device. On a GPU, the copy follows the work on `stream`, and
/// this function waits for the copy.
///
/// Throws `InvalidArgument` unless the memory is host or CUDA memory, or if elements narrower than
/// a byte are padded. It also throws whatever the copy throws.
template <typename Managed>
[[nodiscard]] Tensor from_dlpack(const Domain& domain, Managed* managed,
                                 cuda::Stream stream = nullptr) {
  if (managed == nullptr) throw InvalidArgument("cannot import a null DLPack tensor");
  const std::unique_ptr<Managed, detail::DLPackDeleter> owner(managed);
  std::uint64_t flags = 0;
  if constexpr (detail::VersionedDLPack<Managed>) {
    if (managed->version.major != 1) {
      throw InvalidArgument("cannot import a tensor of DLPack version " +
                            std::to_string(managed->version.major) + ": only 1 is known");
    }
    flags = managed->flags;
  }
  detail::check_dlpack(&managed->dl_tensor, flags);
  return detail::import_view(domain, detail::view_of(&managed->dl_tensor, stream));
}

}  // namespace tensorlease
