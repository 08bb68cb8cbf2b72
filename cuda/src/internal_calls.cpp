// SPDX-License-Identifier: Apache-2.0
// The calls of tensorlease/cuda/internal_calls.hpp.
#include "tensorlease/cuda/internal_calls.hpp"

#include <thread>

#include "driver/captures.hpp"
#include "memory/give_back_count.hpp"
#include "runtime.hpp"

namespace tensorlease::detail {

using namespace std::chrono_literals;

namespace {

template <typename Action>
void for_each_runtime(const Action& action) {
  for (const Domain& domain : Runtime::domains())
    action(Runtime::of(DomainState::of(domain).member()));
}

}  // namespace

cuda::Stream private_stream(int device) { return create_private_stream(gpu_at(device)); }

void check_can_send(int device, cuda::Stream stream) {
  refuse_send_if_capturing(gpu_at(device), stream);
}

void give_back_device_memory(Urgency urgency) {
  for_each_runtime([urgency](Runtime& runtime) { runtime.give_back(urgency); });
}

std::uint64_t device_memory_give_backs() noexcept { return give_back_count.load(); }

void reclaim_before_allocating(std::size_t size) noexcept {
  if (size < large_size) return;
  // After an error, the reclaimer does this a moment later.
  ignore_errors([size] {
    for_each_runtime([size](Runtime& runtime) { runtime.reclaim_before_allocating(size); });
  });
}

bool take_over_free(const void* base) noexcept {
  std::shared_ptr<void> deferred_free;
  const auto ask_or_defer = [&](Runtime& runtime) {
    for (std::optional<Clock::time_point> since;
         (since = runtime.exports.request_before_free(address_of(base))) &&
         Clock::now() - *since < peer_delay;) {
      std::this_thread::sleep_for(1ms);
    }
    runtime.exports.defer_free(address_of(base), deferred_free);
  };
  // After an error, importers close the block once the reclaimer has seen that it is freed.
  ignore_errors([&] { for_each_runtime(ask_or_defer); });
  return deferred_free != nullptr;
}

}  // namespace tensorlease::detail
