// SPDX-License-Identifier: Apache-2.0
#include "arrays/devices.hpp"

#include <nanobind/stl/optional.h>

#include "arrays/dlpack_abi.hpp"
#include "bindings/gil.hpp"

namespace tensorlease::python {

namespace {

// A copy on the array's own device.
Tensor copy_beside(const Domain& domain, nb::handle array, const Elements& elements) {
  if (elements.device && library_of(array) == Library::torch) {
    // Torch's own copy needs no wait, and leaves out the gaps between the elements.
    return foreign_elements(callbacks::copy_to_pool(array, domain)).first.view().find_lent();
  }
  const bool is_long = elements.device || takes_long(elements.shape, elements.dtype);
  const nb::object owner = is_long ? owner_of_elements(array) : nb::object();
  const WithoutGil unlocked(is_long);
  return elements.view().copy(domain);
}

// Takes a DLPack tensor out of its capsule. Unlike a Python object, it may be dropped on any
// thread.
template <typename Managed>
std::shared_ptr<void> consume(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::capsule_name) == 0) return nullptr;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::capsule_name));
  PyCapsule_SetName(capsule.ptr(), Managed::used_capsule_name);
  return {managed, detail::DLPackDeleter()};
}

}  // namespace

std::optional<int> parse_device(nb::handle device, Library library) {
  if (device.is_none()) return std::nullopt;
  return nb::cast<std::optional<int>>(callbacks::parse_device(device, library == Library::torch));
}

Tensor copy_array(const Domain& domain, nb::handle array, nb::handle device) {
  const auto [elements, owner] = foreign_elements(array);
  const Library library = library_of(array).value_or(Library::tensorlease);
  const std::optional<int> target =
      device.is_none() ? elements.device : parse_device(device, library);
  if (target == elements.device) return copy_beside(domain, array, elements);

  // Transfers start from shared memory.
  Tensor source = elements.view().find_lent();
  if (!source) source = copy_beside(domain, array, elements);
  const cuda::Stream stream = target ? stream_of(library, *target) : elements.stream;
  const WithoutGil unlocked;
  return target ? cuda::copy(domain, source, *target, stream)
                : cuda::to_host(domain, source, stream);
}

Tensor share_array(const Domain& domain, nb::handle array) {
  auto [elements, capsule] = foreign_elements(array);
  if (Tensor lent = elements.view().find_lent()) return lent;
  if (!elements.device) {
    throw InvalidArgument("private host memory cannot be shared where it is; use Domain.copy");
  }
  const bool is_torch = library_of(array) == Library::torch;
  if (is_torch) capsule = callbacks::lend_gpu_tensor(array, domain);
  std::shared_ptr<void> keep_alive = consume<dl::Versioned>(capsule);
  if (!keep_alive) keep_alive = consume<dl::Legacy>(capsule);
  const WithoutGil unlocked;
  return elements.view().share(domain, std::move(keep_alive),
                               is_torch ? cuda::Owner::caches : cuda::Owner::frees);
}

}  // namespace tensorlease::python
