// SPDX-License-Identifier: Apache-2.0
// Reads the machine's limits and the environment, and plans a new domain within them.
#include "tensorlease/core/machine.hpp"

#include <boost/range/irange.hpp>
#include <linux/magic.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "memory/headroom.hpp"
#include "tensorlease/core/guard.hpp"
#include "tensorlease/core/region.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

std::optional<std::uint64_t> soft_limit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur;
}

// Returns the largest capacity, up to `wanted`, whose file is no larger than `limit`.
std::uint64_t fit_file(std::uint64_t wanted, std::uint64_t limit, const char* cause) {
  const std::uint64_t smallest = Geometry(chunk_size).file_size;
  if (smallest > limit) {
    throw DomainError(cat("the smallest domain needs ", format_bytes(smallest), ", but ", cause,
                          " allows ", format_bytes(limit)));
  }
  const auto fits = [limit](std::uint64_t chunks) {
    return Geometry(chunks * chunk_size).file_size <= limit;
  };
  const auto counts = boost::irange<std::uint64_t>(1, wanted / chunk_size + 1);
  return (std::partition_point(counts.begin(), counts.end(), fits) - counts.begin()) * chunk_size;
}

}  // namespace

MachineLimits read_machine_limits() {
  MachineLimits limits;
  struct sysinfo system {};
  sysinfo(&system);
  limits.memory = (std::uint64_t{system.totalram} + system.totalswap) * system.mem_unit;

  // Only tmpfs is known to keep the locks and the holes that a domain relies on.
  struct statfs shm {};
  if (access(shm_folder, W_OK | X_OK) == 0 && statfs(shm_folder, &shm) == 0 &&
      shm.f_type == TMPFS_MAGIC) {
    const bool unlimited = shm.f_blocks == 0;
    limits.shm_size = unlimited ? limits.memory : shm.f_blocks * shm.f_bsize;
    limits.shm_free = unlimited ? limits.memory : shm.f_bavail * shm.f_bsize;
  }
  limits.cgroup_memory = cgroup_memory_limit();
  limits.file_size = soft_limit(RLIMIT_FSIZE);
  if (const auto total = soft_limit(RLIMIT_AS)) {
    const std::uint64_t used = read_number("/proc/self/statm") * page_size();
    limits.address_space = *total - std::min(*total, used);
  }
  return limits;
}

DomainOptions with_environment(DomainOptions options) {
  is_guard_requested();  // This refuses a bad value before anything has been created.
  if (const auto text = environment("TENSORLEASE_BACKING"); text && !options.backing) {
    if (*text != "shm" && *text != "memfd") {
      throw InvalidArgument(
          cat("TENSORLEASE_BACKING is ", quote(*text), ", but must be shm or memfd"));
    }
    options.backing = *text == "shm" ? Backing::shm : Backing::memfd;
  }
  if (const auto text = environment("TENSORLEASE_CAPACITY"); text && !options.capacity) {
    options.capacity = parse_size(*text);
    if (options.capacity.value_or(0) == 0) {
      throw InvalidArgument(cat("TENSORLEASE_CAPACITY is ", quote(*text),
                                ", but must be a positive size such as 1048576, 512M or 2GiB"));
    }
  }
  if (options.capacity == 0) throw InvalidArgument("the capacity is 0, but must be positive");
  return options;
}

DomainPlan plan_domain(const DomainOptions& options, const MachineLimits& limits) {
  std::uint64_t ceiling = std::min(limits.memory, max_capacity);
  if (const auto limit = limits.cgroup_memory) {
    ceiling = std::min(ceiling, *limit - (options.capacity ? 0 : cgroup_reserve(*limit)));
  }
  const std::uint64_t offered =
      options.backing == Backing::shm ? limits.shm_size.value_or(limits.memory) : limits.memory;

  DomainPlan plan;
  plan.backing_is_forced = options.backing.has_value();
  plan.capacity_is_explicit = options.capacity.has_value();
  plan.capacity =
      std::min(round_up(std::min(options.capacity.value_or(offered), ceiling), chunk_size),
               std::max(ceiling / chunk_size * chunk_size, chunk_size));
  if (limits.file_size) {
    plan.capacity = fit_file(plan.capacity, *limits.file_size, "RLIMIT_FSIZE (ulimit -f)");
  }
  if (limits.address_space) {
    // The other half of the address space is left for the program. The guard maps the file twice.
    const bool is_guarded = is_guard_requested();
    plan.capacity = fit_file(
        plan.capacity, *limits.address_space / (is_guarded ? 4 : 2),
        is_guarded ? "a quarter of RLIMIT_AS (ulimit -v)" : "half of RLIMIT_AS (ulimit -v)");
  }
  // If /dev/shm could not take the file at its largest, memfd gives the domain more room.
  const std::uint64_t reserve = options.capacity ? 0 : machine_reserve(limits.memory);
  const std::uint64_t largest =
      std::min(Geometry(plan.capacity).file_size, limits.memory - reserve);
  const bool shm_has_room = limits.shm_size && limits.shm_free >= std::max(min_free_shm, largest);
  plan.backing = options.backing.value_or(shm_has_room ? Backing::shm : Backing::memfd);
  return plan;
}

std::optional<std::uint64_t> parse_size(std::string_view text) {
  double number = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, number, std::chars_format::fixed);
  if (error != std::errc{} || !(number >= 0)) return std::nullopt;

  std::string suffix;
  for (const char c : std::string_view(rest, end)) {
    if (c != ' ') suffix += static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  }
  if (suffix.empty() || suffix == "B") {
    if (number != std::floor(number)) return std::nullopt;
  } else {
    const std::size_t power = std::string_view("KMGT").find(suffix.front());
    const std::string unit = suffix.substr(1);
    if (power == std::string_view::npos) return std::nullopt;
    if (!unit.empty() && unit != "B" && unit != "I" && unit != "IB") return std::nullopt;
    number = std::ldexp(number, 10 * static_cast<int>(power + 1));
  }
  if (number >= std::ldexp(1, 63)) return std::nullopt;
  return static_cast<std::uint64_t>(number);
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets any
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  if (getentropy(bytes.data(), count) != 0) throw_system_error("cannot draw random bytes", errno);
  return bytes;
}

}  // namespace tensorlease::detail
