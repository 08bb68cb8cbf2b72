// SPDX-License-Identifier: Apache-2.0
// Repairs the channels of every kind after a member's death.
#include "tensorlease/ipc/channel_kinds.hpp"

#include "tensorlease/core/transaction.hpp"

namespace tensorlease::detail {

void repair_channels(const Context& context) {
  const Table<ObjectRecord>& objects = context.region.objects;
  for (std::uint32_t id = 1; id < objects.used(); ++id) {
    if (objects[id].kind == ObjectKind::unused || objects[id].kind == ObjectKind::scope) continue;
    const Transaction keeps_channel_from_ending(context);
    for_each_channel_kind([&](const auto& kind) {
      if (objects[id].kind == kind.id) kind.repair(context, id);
    });
  }
}

}  // namespace tensorlease::detail
