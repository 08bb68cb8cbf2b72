// SPDX-License-Identifier: Apache-2.0
// The layer in a build without CUDA. Such a process can still receive and forward GPU tensors.
#include "backend.hpp"
#include "tensorlease/cuda.hpp"
#include "tensorlease/cuda/internal_calls.hpp"

namespace tensorlease {

namespace {

[[noreturn]] void refuse() {
  throw DeviceError(
      "cannot use a GPU: CUDA is off in this build of tensorlease; rebuild it with the CUDA "
      "Toolkit's headers");
}

}  // namespace

std::byte* detail::cuda_data(LocalHold& /*local*/) { refuse(); }
bool detail::cuda_is_lost(const LocalHold& /*local*/) noexcept { return false; }
void detail::cuda_unpin_idle(Member& /*member*/) {}
cuda::Stream detail::private_stream(int /*device*/) { refuse(); }
void detail::check_can_send(int /*device*/, cuda::Stream /*stream*/) {}
bool detail::has_pending_sends() { return false; }
void detail::give_back_device_memory(Urgency /*urgency*/) {}
std::uint64_t detail::device_memory_give_backs() noexcept { return 0; }
void detail::reclaim_before_allocating(std::size_t /*size*/) noexcept {}
bool detail::take_over_free(const void* /*base*/) noexcept { return false; }

namespace cuda {

// NOLINTBEGIN(performance-unnecessary-value-param)
int device_count() { return 0; }
DriverInfo driver_info() { refuse(); }
int device_of(const Tensor&) { refuse(); }
Tensor empty(const Domain&, Dims, DType, int, Stream) { refuse(); }
Tensor share(const Domain&, void*, std::size_t, Stream, std::shared_ptr<void>, Owner) { refuse(); }
Tensor copy(const Domain&, const Tensor&, int, Stream) { refuse(); }
Tensor copy(const Domain&, const void*, std::size_t, int, Stream) { refuse(); }
Tensor to_host(const Domain&, const Tensor&, Stream) { refuse(); }
void* use_on(const Tensor&, Stream) { refuse(); }
void use_on(const Message& message, Stream) {
  for (const Message::Entry& entry : message) {
    if (entry.tensor.storage().on_device()) refuse();
  }
}
void hold_for_all_streams(const Tensor&) { refuse(); }
void* pin(const Tensor&, int, Stream) { refuse(); }
Tensor record_event(const Domain&, int, Stream) { refuse(); }
bool wait(const Tensor&, Timeout) { refuse(); }
bool collect(const Domain&, Timeout) { return true; }
CaptureGuard::CaptureGuard() = default;
CaptureGuard::~CaptureGuard() = default;
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace cuda

}  // namespace tensorlease
