// SPDX-License-Identifier: Apache-2.0
// Gets the statistics of a domain, from its file or from one of its members.
#pragma once

#include <optional>
#include <string>

#include "tensorlease/core/region.hpp"
#include "tensorlease/ipc/address.hpp"
#include "tensorlease/ipc/loader_stats.hpp"
#include "tensorlease/stats.hpp"

namespace tensorlease::detail {

/// Counts who holds what, and fills in all but the domain's name, which is not in its file. This
/// takes no lock and changes nothing.
Stats collect_stats(const Region& region);

/// Gets the statistics from a member, without joining the domain or receiving its file. Returns
/// nothing if no domain is at `address`. Throws as `send_request` does. It also fills `loaders`,
/// unless that is null.
std::optional<Stats> request_stats(const Address& address, Timeout timeout,
                                   std::vector<LoaderStats>* loaders = nullptr);

/// Returns a sentence that names the largest holders of host storages, or of device storages.
std::string describe_holders(const Stats& stats, bool on_device = false);

}  // namespace tensorlease::detail
