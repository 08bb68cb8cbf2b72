// SPDX-License-Identifier: Apache-2.0
// What the machine and the environment allow a new domain.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "tensorlease/options.hpp"

namespace tensorlease::detail {

inline constexpr const char* shm_folder = "/dev/shm";
/// The default backing is memfd unless /dev/shm has this much free, and room for the whole domain.
inline constexpr std::uint64_t roomy_shm = std::uint64_t{1} << 30;

/// In bytes. A limit that is absent does not apply.
struct MachineLimits {
  std::uint64_t memory = 0;               ///< RAM and swap
  std::optional<std::uint64_t> shm_size;  ///< absent unless /dev/shm is a writable tmpfs
  std::uint64_t shm_free = 0;
  std::optional<std::uint64_t> cgroup_memory;
  std::optional<std::uint64_t> file_size;      ///< RLIMIT_FSIZE
  std::optional<std::uint64_t> address_space;  ///< what RLIMIT_AS has left
};

struct Plan {
  Backing backing = Backing::shm;
  bool backing_is_forced = false;
  std::uint64_t capacity = 0;
  bool capacity_is_explicit = false;
};

MachineLimits read_machine_limits();

/// Fills in what `options` leaves out from the environment. Throws `InvalidArgument` for a bad
/// value.
DomainOptions with_environment(DomainOptions options);

/// Throws `DomainError` if the limits leave no room for a domain.
Plan plan_domain(const DomainOptions& options, const MachineLimits& limits);

/// Reads "1048576", "512M" or "1.5GiB". Every suffix is a power of 1024.
std::optional<std::uint64_t> parse_size(std::string_view text);

/// The variable's value, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

std::string random_bytes(std::size_t count);

}  // namespace tensorlease::detail
