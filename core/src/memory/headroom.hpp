// SPDX-License-Identifier: Apache-2.0
// Finds out how much more memory this process can take without triggering the OOM killer.
//
// The kernel does not refuse shared pages to a cgroup or a machine that is full. It kills a process
// instead. So a domain checks before it grows, and stops while there is still room for the rest of
// the job.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tensorlease::detail {

/// Returns the text of a file of /proc or /sys, or an empty string if the file cannot be read.
std::string read_kernel_file(const std::string& path);
/// Returns the number at the start of such a file, or 0 if there is none.
std::uint64_t read_number(const std::string& path);

/// Returns the lowest memory limit of this process's cgroup and its ancestors, in cgroup v1 or v2.
/// `root` is put before every path that is read.
std::optional<std::uint64_t> cgroup_memory_limit(const std::string& root = "");

/// Returns how much of a cgroup's limit a domain of the default capacity leaves for its registry,
/// for page tables, and for what the job allocates later.
std::uint64_t cgroup_reserve(std::uint64_t limit) noexcept;

/// Returns how much of the machine's memory a domain of the default capacity leaves.
constexpr std::uint64_t machine_reserve(std::uint64_t memory) noexcept { return memory / 32; }

/// A domain's request to commit `bytes` more.
struct Growth {
  std::uint64_t bytes = 0;
  std::uint64_t domain_bytes = 0;  ///< This is what the domain has committed already.
  /// With an explicit capacity, the user has chosen how much to leave, so only growth that cannot
  /// succeed is refused.
  bool capacity_is_explicit = false;
};

/// Returns the reason why the cgroups or the machine have no room for `growth`, or nothing if they
/// have room. Page cache counts as room, and a figure that cannot be read causes no refusal.
std::optional<std::string> find_memory_shortage(const Growth& growth, const std::string& root = "");

/// Returns how much of `free` an optional use of memory may add to the `size` that it has. It
/// leaves a quarter of the `whole`, or eight times its new size if that is less.
std::uint64_t spare_part(std::uint64_t free, std::uint64_t whole, std::uint64_t size) noexcept;
/// Returns the least `spare_part` of the cgroups and the machine. Page cache counts as free, and
/// swap does not.
std::uint64_t find_spare_memory(std::uint64_t size, const std::string& root = "");

/// How short memory is.
enum class Pressure : std::uint8_t {
  none,
  mild,    ///< Less than an eighth is left.
  severe,  ///< The domain could not grow.
};

/// Returns the highest pressure on the cgroups and the machine, for a domain that does not grow.
Pressure find_memory_pressure(const Growth& domain, const std::string& root = "");

}  // namespace tensorlease::detail
