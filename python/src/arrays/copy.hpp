// SPDX-License-Identifier: Apache-2.0
// Bringing an array into a domain, by copying it or by sharing its GPU memory.
#pragma once

#include "arrays/arrays.hpp"

namespace tensorlease::python {

/// Returns the number of the GPU that a string or a `torch.device` names. Returns nothing for the
/// host and for None.
std::optional<int> parse_device(nb::handle device, Library library);

/// Runs `allocate`. If that finds no memory on a GPU, torch gives up its cached
/// memory, and `allocate` runs once more.
template <typename Allocate>
Tensor allocate_beside_torch(bool is_on_gpu, const Allocate& allocate) {
  try {
    return allocate();
  } catch (const OutOfMemory&) {
    if (!is_on_gpu || !share_the_gpu_with_torch()) throw;
  }
  callbacks::empty_cuda_cache();
  return allocate();
}

/// Copies `array` into `domain`, on `device` or, if `device` is None, on the array's own device.
Tensor copy_array(const Domain& domain, nb::handle array, nb::handle device);

/// Shares elements on a GPU where they are, as `cuda::share` does.
Tensor share_gpu_elements(const Domain& domain, const Elements& elements,
                          std::shared_ptr<void> keep_alive, cuda::Owner owner);

/// Shares another library's GPU array without a copy. The array's memory is kept alive for as long
/// as any process holds the result.
Tensor share_array(const Domain& domain, nb::handle array);

}  // namespace tensorlease::python
