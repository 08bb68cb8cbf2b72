// SPDX-License-Identifier: Apache-2.0
// Brings another library's array into a domain.
#include "tensorlease/from_dlpack.hpp"

#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::detail {

Tensor copy_view(const Domain& domain, const ForeignView& view) {
  if (!view.device) return domain.copy(view.data, view.shape, view.dtype, view.strides);
  const DeviceBackend& backend = device_backend(static_cast<DeviceType>(view.device_type));
  Member& member = DomainState::of(domain).member();
  return view.over(backend.copy(member, view.bytes(), *view.device, view.stream));
}

Tensor import_view(const Domain& domain, const ForeignView& view) {
  if (view.device && !has_device_backend(static_cast<DeviceType>(view.device_type))) {
    throw InvalidArgument("cannot import a DLPack tensor of device type " +
                          std::to_string(view.device_type));
  }
  const Tensor lent = view.find_lent();
  return lent && Domain::of(lent.storage()) == domain ? lent : copy_view(domain, view);
}

}  // namespace tensorlease::detail
