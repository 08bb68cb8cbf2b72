// SPDX-License-Identifier: Apache-2.0
// Copying and sharing arrays, on the host and on GPUs.
#include "arrays/copy.hpp"

#include <nanobind/stl/optional.h>

#include "arrays/capsules.hpp"
#include "cuda/keep_alives.hpp"
#include "cuda/torch_cuda.hpp"
#include "gil.hpp"

namespace tensorlease::python {

namespace {

Tensor copy_on_same_device(const Domain& domain, nb::handle array, const Elements& elements) {
  if (elements.device && library_of(array) == Library::torch) {
    // Torch's allocator orders any reuse after the current stream, so neither copy needs a wait.
    if (elements.is_row_major() && !elements.empty()) {
      const detail::ForeignView view = elements.view();
      const std::span<std::byte> bytes = view.bytes();
      return view.over(allocate_beside_torch(true, [&, device = *elements.device] {
        const WithoutGil unlocked;
        return cuda::copy(domain, bytes.data(), bytes.size(), device, elements.stream);
      }));
    }
    // Torch's own copy leaves out the gaps between the elements.
    return foreign_elements(callbacks::copy_to_pool(array, domain)).first.view().find_lent();
  }
  const bool releases_gil = elements.device || should_release_gil(elements.shape, elements.dtype);
  const nb::object owner = releases_gil ? owner_of_elements(array) : nb::object();
  const WithoutGil unlocked(releases_gil);
  return detail::copy_view(domain, elements.view());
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
  if (target == elements.device) return copy_on_same_device(domain, array, elements);

  // A copy between devices needs its source in shared memory.
  Tensor source = elements.view().find_lent();
  if (!source) source = copy_on_same_device(domain, array, elements);
  const cuda::Stream stream = target ? stream_of(library, *target) : elements.stream;
  return allocate_beside_torch(target.has_value(), [&] {
    const WithoutGil unlocked;
    return target ? cuda::copy(domain, source, *target, stream)
                  : cuda::to_host(domain, source, stream);
  });
}

Tensor share_gpu_elements(const Domain& domain, const Elements& elements,
                          std::shared_ptr<void> keep_alive, cuda::Owner owner) {
  keep_alive = until_python_exits(std::move(keep_alive));
  const WithoutGil unlocked;
  const detail::ForeignView view = elements.view();
  const std::span<std::byte> bytes = view.bytes();
  if (bytes.empty()) return detail::copy_view(domain, view);
  return view.over(cuda::share(domain, bytes.data(), bytes.size(), elements.stream,
                               std::move(keep_alive), owner));
}

Tensor share_array(const Domain& domain, nb::handle array) {
  const bool is_torch = is_any_torch_tensor(array);
  if (is_torch) callbacks::prepare_to_lend(array);
  const auto [elements, capsule] = foreign_elements(array);
  if (Tensor lent = find_shared(array, elements)) return lent;
  if (!elements.device) {
    throw InvalidArgument("private host memory cannot be shared where it is; use Domain.copy");
  }
  return is_torch
             ? share_gpu_elements(domain, elements, lease_allocation(array), cuda::Owner::caches)
             : share_gpu_elements(domain, elements, consume_capsule(capsule), cuda::Owner::frees);
}

}  // namespace tensorlease::python
