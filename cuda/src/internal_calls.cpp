// SPDX-License-Identifier: Apache-2.0
// The calls of tensorlease/cuda/internal_calls.hpp.
#include "tensorlease/cuda/internal_calls.hpp"

#include <thread>

#include "driver/captures.hpp"
#include "memory/give_back_count.hpp"
#include "runtime.hpp"

namespace tensorlease::detail {

using namespace std::chrono_literals;

cuda::Stream private_stream(int device) { return create_private_stream(gpu_at(device)); }

void check_can_send(int device, cuda::Stream stream) {
  refuse_send_if_capturing(gpu_at(device), stream);
}

void give_back_device_memory(Urgency urgency) {
  // During a capture, dropped tensors are not released, however long the wait.
  Runtime::Collection collection{.timeout = is_capture_announced() ? 0s : 1s, .unpins = false};
  if (urgency == Urgency::out_of_memory) collection.wait_for_receivers = collection.timeout;
  for (const Domain& domain : Runtime::domains()) {
    Runtime::of(DomainState::of(domain).member()).collect(collection);
  }
}

std::uint64_t device_memory_give_backs() noexcept { return give_back_count.load(); }

void close_imports_before_free(const void* base) noexcept {
  // After an error, importers close the block once the reclaimer has seen that it is freed.
  ignore_errors([base] {
    for (const Domain& domain : Runtime::domains()) {
      Member& member = DomainState::of(domain).member();
      Exports& exports = Runtime::of(member).exports;
      for (std::optional<Clock::time_point> since;
           (since = exports.request_before_free(address_of(base))) && Clock::now() - *since < 1s;) {
        std::this_thread::sleep_for(1ms);
        reap_dead_members(member.region());
      }
    }
  });
}

}  // namespace tensorlease::detail
