// SPDX-License-Identifier: Apache-2.0
// Measurements of a domain and of its processes.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "stress/report.hpp"
#include "tensorlease/core/hold_word.hpp"
#include "tensorlease/domain.hpp"

namespace tensorlease::detail {
class Region;
}

namespace tensorlease::cli {

/// Looks into a domain's registry. Only `leaked_bytes` reaps anyone or changes anything.
class Inspector {
 public:
  explicit Inspector(const Domain& domain);

  [[nodiscard]] detail::HoldWord self() const;
  [[nodiscard]] const detail::Region& region() const;
  /// The members whose locks are held.
  [[nodiscard]] std::uint64_t live_members() const;
  /// Trims, and returns the most of: what is held, what keeps the heap from being one free extent,
  /// and what of the heap still takes memory, if the system can take any back. An open queue or
  /// scope counts.
  [[nodiscard]] std::uint64_t leaked_bytes() const;

 private:
  std::shared_ptr<detail::DomainState> state_;
  mutable std::uint64_t unrecorded_bytes_ = 0;  // found before a trim, and so only once
};

struct Resources {
  std::uint64_t processes = 0;
  // Summed over the processes.
  std::uint64_t descriptors = 0;
  std::uint64_t mappings = 0;
  std::uint64_t resident_bytes = 0;  ///< private memory
  // The domain's.
  std::uint64_t registry_bytes = 0;
  std::uint64_t committed_bytes = 0;

  void add_process(pid_t pid);
  [[nodiscard]] Figures figures() const;
};

/// A sentence for each resource that grew by more than warming up explains.
std::vector<std::string> find_growth(const Resources& early, const Resources& end);

}  // namespace tensorlease::cli
