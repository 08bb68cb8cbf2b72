// SPDX-License-Identifier: Apache-2.0
// What is the same for the channels of every kind: their lifetime, and repair after a death.
#include "tensorlease/ipc/channel_kinds.hpp"

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

void check_same_lifetime(std::optional<bool> wanted, bool temporary) {
  if (!wanted || *wanted == temporary) return;
  throw InvalidArgument(cat("it exists, and is ", temporary ? "" : "not ", "temporary"));
}

void repair_channels(const Context& context) {
  const Table<ObjectRecord>& objects = context.region.objects;
  for (std::uint32_t id = 1; id < objects.used(); ++id) {
    if (objects[id].kind == ObjectKind::unused || objects[id].kind == ObjectKind::scope) continue;
    Transaction transaction(context);
    for_each_channel_kind([&](const auto& kind) {
      if (objects[id].kind == kind.id) kind.repair(transaction, id);
    });
  }
}

}  // namespace tensorlease::detail
