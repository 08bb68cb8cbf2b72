// SPDX-License-Identifier: Apache-2.0
// The limits that the machine and the environment put on a new domain, and the choice of its
// backing and capacity.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "tensorlease/options.hpp"

namespace tensorlease::detail {

inline constexpr const char* shm_folder = "/dev/shm";
/// The default backing is memfd unless /dev/shm has this much free, and room for the whole domain.
inline constexpr std::uint64_t min_free_shm = std::uint64_t{1} << 30;

/// The machine's limits, in bytes. A limit that is absent does not apply.
struct MachineLimits {
  std::uint64_t memory = 0;               ///< This is RAM plus swap.
  std::optional<std::uint64_t> shm_size;  ///< This is absent unless /dev/shm is a writable tmpfs.
  std::uint64_t shm_free = 0;
  std::optional<std::uint64_t> cgroup_memory;
  std::optional<std::uint64_t> file_size;      ///< This is RLIMIT_FSIZE.
  std::optional<std::uint64_t> address_space;  ///< This is what RLIMIT_AS has left.
};

/// The backing and the capacity with which a domain will be created.
struct DomainPlan {
  Backing backing = Backing::shm;
  bool backing_is_forced = false;
  std::uint64_t capacity = 0;
  bool capacity_is_explicit = false;
};

MachineLimits read_machine_limits();

/// Fills in the options that are absent from environment variables. Throws `InvalidArgument` for a
/// bad value.
DomainOptions with_environment(DomainOptions options);

/// Chooses the backing and the capacity. Throws `DomainError` if the limits leave no room for a
/// domain.
DomainPlan plan_domain(const DomainOptions& options, const MachineLimits& limits);

/// Parses "1048576", "512M" or "1.5GiB". Every suffix is a power of 1024. Returns nothing for any
/// other text.
std::optional<std::uint64_t> parse_size(std::string_view text);

/// Returns an environment variable's value, or nothing if it is unset or empty.
std::optional<std::string> environment(const char* name);

std::string random_bytes(std::size_t count);

}  // namespace tensorlease::detail
