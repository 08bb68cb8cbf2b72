// SPDX-License-Identifier: Apache-2.0
// The private functions with which the package fits GPU sharing to torch and to Python's exit.
#include "bindings/bindings.hpp"
#include "cuda/keep_alives.hpp"
#include "cuda/torch_cuda.hpp"
#include "gil.hpp"
#include "tensorlease/cuda/internal_calls.hpp"

namespace tensorlease::python {

namespace {

nb::capsule make_capture_guard() {
  auto guard = without_gil(std::make_unique<cuda::CaptureGuard>);
  const auto destroy = [](void* made) noexcept { delete static_cast<cuda::CaptureGuard*>(made); };
  return {guard.release(), destroy};
}

template <detail::Urgency urgency>
void give_back() {
  without_gil([] { detail::give_back_device_memory(urgency); });
}

}  // namespace

void bind_cuda(nb::module_& module) {
  module.def("_capture_guard", make_capture_guard);
  module.def("_give_back_device_memory", give_back<detail::Urgency::tidying>);
  module.def("_reclaim_keep_alives", give_back<detail::Urgency::keep_alives>);
  module.def("_has_pending_sends", [] { return without_gil(detail::has_pending_sends); });
  module.def("_hook_torch_cuda_allocator", hook_torch_cuda_allocator);
  module.def("_stand_in_for_leased", stand_in_for_leased);
  module.def("_stop_destroying_keep_alives", [] { without_gil(stop_destroying_keep_alives); });
}

}  // namespace tensorlease::python
