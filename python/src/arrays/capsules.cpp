// SPDX-License-Identifier: Apache-2.0
// DLPack capsules, in their legacy and versioned forms.
#include "arrays/capsules.hpp"

#include "gil.hpp"

namespace tensorlease::python {

namespace {

// The name of a capsule whose tensor no consumer has taken yet.
template <typename Managed>
constexpr const char* capsule_name =
    detail::VersionedDLPack<Managed> ? "dltensor_versioned" : "dltensor";

template <typename Managed>
Managed* peek(nb::handle capsule) noexcept {
  if (PyCapsule_IsValid(capsule.ptr(), capsule_name<Managed>) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), capsule_name<Managed>));
}

template <typename Managed>
nb::object wrap_in_capsule(Managed* managed) {
  // A consumer renames the capsule, and then calls the deleter itself.
  PyObject* capsule = PyCapsule_New(managed, capsule_name<Managed>, [](PyObject* self) {
    if (auto* unconsumed = peek<Managed>(self)) unconsumed->deleter(unconsumed);
  });
  if (capsule == nullptr) managed->deleter(managed);
  return checked(capsule);
}

template <typename Managed>
std::shared_ptr<void> consume(nb::handle capsule) {
  auto* managed = peek<Managed>(capsule);
  if (managed == nullptr) return nullptr;
  PyCapsule_SetName(capsule.ptr(),
                    detail::VersionedDLPack<Managed> ? "used_dltensor_versioned" : "used_dltensor");
  return {managed, detail::DLPackDeleter()};
}

}  // namespace

std::optional<Elements> elements_of(const DLTensor& view) {
  const detail::ForeignView known = detail::view_of(&view, nullptr);
  if (known.device && known.device_type != kDLCUDA) return std::nullopt;
  Elements elements{known.data,         known.dtype, {view.shape, view.shape + view.ndim},
                    DimList(view.ndim), false,       known.device};
  std::int64_t row_major = 1;
  for (int dim = view.ndim; dim-- > 0;) {
    elements.strides[dim] = view.strides == nullptr ? row_major : view.strides[dim];
    if (__builtin_mul_overflow(row_major, std::max<std::int64_t>(view.shape[dim], 1), &row_major)) {
      row_major = 0;  // Making a tensor of so large a shape fails later.
    }
  }
  return elements;
}

std::optional<Elements> elements_in_capsule(nb::handle capsule) {
  if (const auto* legacy = peek<DLManagedTensor>(capsule)) {
    detail::check_dlpack(&legacy->dl_tensor);
    return elements_of(legacy->dl_tensor);
  }
  const auto* versioned = peek<DLManagedTensorVersioned>(capsule);
  if (versioned == nullptr || versioned->version.major != 1) {
    throw nb::buffer_error("__dlpack__ did not return an unused capsule of DLPack 0 or 1");
  }
  detail::check_dlpack(&versioned->dl_tensor, versioned->flags);
  std::optional<Elements> elements = elements_of(versioned->dl_tensor);
  if (elements) elements->read_only = (versioned->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  return elements;
}

std::shared_ptr<void> consume_capsule(nb::handle capsule) {
  const std::shared_ptr<void> versioned = consume<DLManagedTensorVersioned>(capsule);
  return versioned ? versioned : consume<DLManagedTensor>(capsule);
}

void open_on(const Tensor& tensor, cuda::Stream stream) {
  without_gil([&] { cuda::use_on(tensor, stream); });
}

nb::object make_capsule(Tensor tensor, std::optional<std::uint64_t> flags, cuda::Stream stream) {
  if (tensor.storage().on_device()) open_on(tensor, stream);
  if (!flags) return wrap_in_capsule(to_dlpack<DLManagedTensor>(std::move(tensor), stream));
  auto* managed = to_dlpack<DLManagedTensorVersioned>(std::move(tensor), stream);
  managed->flags = *flags;
  return wrap_in_capsule(managed);
}

nb::object make_pinned_capsule(Tensor tensor, int device) {
  void* address = nullptr;
  {
    // Registering memory for the first time takes milliseconds.
    const WithoutGil unlocked;
    address = cuda::pin(tensor, device);
    cuda::hold_for_all_streams(tensor);
  }
  auto* managed = to_dlpack<DLManagedTensor>(std::move(tensor));
  managed->dl_tensor.data = address;
  return wrap_in_capsule(managed);
}

}  // namespace tensorlease::python
