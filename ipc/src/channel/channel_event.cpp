// SPDX-License-Identifier: Apache-2.0
// Rings the bells that are armed on an event.
#include "channel/channel_event.hpp"

#include <bit>

#include "tensorlease/ipc/bell_ringer.hpp"

namespace tensorlease::detail {

void ChannelEvent::ring() noexcept {
  // A member that is still joining has no ringer, and leaves the bits to the next notification.
  const BellRinger* ringer = BellRinger::find(reinterpret_cast<std::byte*>(this) - offset_.get());
  if (ringer == nullptr) return;
  std::uint64_t armed = armed_.exchange(0);
  critical_window();
  const std::uint32_t highest = highest_bell_.load();
  for (; armed != 0; armed &= armed - 1) {
    for (std::uint32_t bell = std::countr_zero(armed); bell <= highest; bell += bits) {
      ringer->ring(bell);
    }
  }
}

}  // namespace tensorlease::detail
