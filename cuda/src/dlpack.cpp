// SPDX-License-Identifier: Apache-2.0
#include "tensorlease/dlpack.hpp"

#include "tensorlease/core/fork_gate.hpp"
#include "tensorlease/core/shape.hpp"

namespace tensorlease::detail {

namespace {

using Loans = std::multimap<const std::byte*, const Storage*>;

// By each storage's first byte; host and device addresses never coincide. The fork gate guards it.
// It is never destroyed, since a library may give its loans back from a static destructor.
Loans& loans() {
  static constinit Loans* all = nullptr;
  if (all == nullptr) all = new Loans;
  return *all;
}

Reach reach_of(const ForeignView& view) {
  const auto bytes = static_cast<std::int64_t>(contiguous_bytes(view.shape, view.dtype));
  if (bytes == 0 || view.strides.empty()) return {0, bytes};
  return detail::reach_of(view.shape, view.strides, view.dtype);
}

// The elements of `view`, in a tensor of the bytes that they reach.
Tensor within(const Tensor& bytes, const ForeignView& view, Reach reach) {
  return {bytes.storage(), view.dtype, view.shape, view.strides, bytes.byte_offset() - reach.begin};
}

}  // namespace

LentTensor::LentTensor(Tensor tensor, std::optional<cuda::Stream> stream)
    : tensor_(std::move(tensor)) {
  if (!tensor_) throw InvalidArgument("cannot lend a null tensor");
  if (tensor_.storage().on_device()) {
    if (!stream) return;
    cuda::use_on(tensor_, *stream);
    cuda::hold_for_all_streams(tensor_);
  }
  const std::byte* start = tensor_.storage().data();
  if (start == nullptr) return;
  const ForkGate gate;
  entry_ = loans().emplace(start, &tensor_.storage());
}

LentTensor::~LentTensor() {
  if (!entry_) return;
  const ForkGate gate;
  loans().erase(*entry_);
}

Storage LentTensor::find(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const ForkGate gate;
  auto entry = loans().upper_bound(byte);
  if (entry == loans().begin()) return {};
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
    return {};  // it is misaligned, or only a part of someone's GPU memory was shared
  }
  if (device) cuda::use_on(tensor, stream);
  return tensor;
}

Tensor ForeignView::share(const Domain& domain, std::shared_ptr<void> keep_alive,
                          cuda::Owner owner) const {
  const Reach reach = reach_of(*this);
  if (reach.end == reach.begin) return copy(domain);
  return within(cuda::share(domain, data + reach.begin, reach.end - reach.begin, stream,
                            std::move(keep_alive), owner),
                *this, reach);
}

Tensor ForeignView::copy(const Domain& domain) const {
  if (!device) return domain.copy(data, shape, dtype, strides);
  const Reach reach = reach_of(*this);
  const Tensor bytes =
      cuda::copy(domain, data + reach.begin, reach.end - reach.begin, *device, stream);
  static_cast<void>(cuda::wait(cuda::record_event(domain, *device, stream), Timeout::max()));
  return within(bytes, *this, reach);
}

}  // namespace tensorlease::detail
