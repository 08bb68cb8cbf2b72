// SPDX-License-Identifier: Apache-2.0
// Counts who holds what. It takes no lock and changes nothing.
#pragma once

#include <string>
#include <vector>

#include "tensorlease/core/region.hpp"
#include "tensorlease/stats.hpp"

namespace tensorlease::detail {

struct CollectedStats {
  /// Without the domain's name, and with only the names and holdings of its queues, topics and
  /// catalog entries.
  Stats stats;
  /// The named object of each of those.
  std::vector<std::uint32_t> queue_objects;
  std::vector<std::uint32_t> topic_objects;
  std::vector<std::uint32_t> entry_objects;
};

CollectedStats collect_stats(const Region& region);

/// A sentence that names the largest holders of host storages, or of device storages.
std::string describe_holders(const Stats& stats, bool on_device = false);

}  // namespace tensorlease::detail
