// SPDX-License-Identifier: Apache-2.0
// Write-protects a message that has many readers, if the guard is on.
#pragma once

#include <optional>

#include "tensorlease/core/region.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease::detail {

/// Gives the host tensors of a message, if there is one, guarded handles that name the channel with
/// this id. The region must be guarded, and the caller must have the channel open.
[[gnu::cold]] std::optional<Message> guard_message(const Region& region, std::uint32_t object_id,
                                                   std::optional<Message> message);

}  // namespace tensorlease::detail
