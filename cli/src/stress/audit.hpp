// SPDX-License-Identifier: Apache-2.0
// Measures a domain and its processes, to find leaks and growth.
#pragma once

#include <string>
#include <vector>

#include "stress/storm.hpp"
#include "stress/supervisor.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::cli {

/// Reads a domain's registry. Only `leaked_bytes` reaps members or changes anything.
class DomainAuditor {
 public:
  /// The domain must outlive this object.
  explicit DomainAuditor(const Domain& domain)
      : member_(detail::DomainState::of(domain).member()) {}

  [[nodiscard]] detail::HoldWord self() const { return member_.self(); }
  [[nodiscard]] const detail::Region& region() const { return member_.region(); }
  /// Counts the members whose liveness locks are held.
  [[nodiscard]] std::uint64_t live_members() const;
  /// Trims the domain, and returns the largest of three measures: the bytes that are held, the
  /// bytes outside the largest free extent, and the bytes of the heap that still take memory, if
  /// the system can take memory back. An open queue or scope counts as leaked.
  [[nodiscard]] std::uint64_t leaked_bytes() const;

 private:
  detail::Member& member_;
  // The bytes of chunks that had pages while recorded as empty. A trim hides them, so they add up
  // here.
  mutable std::uint64_t unrecorded_bytes_ = 0;
};

/// The resources that a storm uses at one moment.
struct Resources {
  std::uint64_t processes = 0;
  // These three fields are sums over the processes.
  std::uint64_t descriptors = 0;
  std::uint64_t mappings = 0;
  std::uint64_t resident_bytes = 0;  ///< This counts only private memory.
  // These two fields describe the domain.
  std::uint64_t registry_bytes = 0;
  std::uint64_t committed_bytes = 0;

  void add_process(pid_t pid);
  [[nodiscard]] Figures figures() const;
};

/// Returns a sentence for each resource that grew by more than warming up explains.
std::vector<std::string> find_growth(const Resources& early, const Resources& end);

}  // namespace tensorlease::cli
