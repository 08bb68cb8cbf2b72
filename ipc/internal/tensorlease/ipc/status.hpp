// SPDX-License-Identifier: Apache-2.0
// Looking at a domain from outside: the asker neither joins it nor gets its file.
#pragma once

#include <optional>

#include "tensorlease/ipc/address.hpp"
#include "tensorlease/stats.hpp"

namespace tensorlease::proto {
class Snapshot;
}

namespace tensorlease::detail {

void encode_stats(const Stats& stats, proto::Snapshot& snapshot);

/// Nothing if no domain is at `address`. Throws as `ask` does.
std::optional<Stats> ask_for_stats(const Address& address, Timeout timeout);

}  // namespace tensorlease::detail
