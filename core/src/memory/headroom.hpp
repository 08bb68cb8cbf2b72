// SPDX-License-Identifier: Apache-2.0
// How much more memory this process can take before the OOM killer comes.
//
// The kernel does not refuse shared pages to a cgroup or a machine that is full. It kills a process
// instead. So a domain looks before it grows, and stops while there is room for the rest of the
// job.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tensorlease::detail {

/// The lowest memory limit of this process's cgroup and its ancestors, in either hierarchy.
/// `root` is put before every path that is read.
std::optional<std::uint64_t> cgroup_memory_limit(const std::string& root = "");

/// What a domain of the default capacity leaves of a cgroup's limit: for its registry, for page
/// tables, and for what the job allocates later.
std::uint64_t cgroup_reserve(std::uint64_t limit) noexcept;

/// What it leaves of the machine's memory.
constexpr std::uint64_t machine_reserve(std::uint64_t memory) noexcept { return memory / 32; }

struct Growth {
  std::uint64_t bytes = 0;
  std::uint64_t domain_bytes = 0;  ///< what the domain has committed already
  /// Then the user has chosen how much to leave, and only growth that cannot succeed is refused.
  bool capacity_is_explicit = false;
};

/// Says why the cgroups or the machine have no room for `growth`, or nothing if they have. Page
/// cache counts as room, and a figure that cannot be read refuses nothing.
std::optional<std::string> find_memory_shortage(const Growth& growth, const std::string& root = "");

}  // namespace tensorlease::detail
