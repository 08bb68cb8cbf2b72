// SPDX-License-Identifier: Apache-2.0
// The `doctor` subcommand, and its checks of the machine's limits.
#include "inspect/doctor.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <iostream>
#include <iterator>

#include "commands.hpp"
#include "json.hpp"
#include "output.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/address.hpp"
#include "tensorlease/ipc/stats_fields.hpp"

namespace tensorlease::cli {

namespace {

using namespace detail;
using Level = CheckResult::Level;

// Reads the machine's limits, and counts /dev/shm as missing if no nameless file can be made there.
// gVisor's /dev/shm is a large tmpfs with that defect.
MachineLimits read_usable_limits() {
  MachineLimits limits = read_machine_limits();
  if (!Fd::from([] { return open(shm_folder, O_TMPFILE | O_RDWR, 0600); })) {
    limits.shm_size.reset();
    limits.shm_free = 0;
  }
  return limits;
}

CheckResult check_shm(const MachineLimits& limits, const DomainOptions& options) {
  CheckResult result{
      "/dev/shm", Level::ok, "missing, not writable, or not a tmpfs with O_TMPFILE", {}};
  if (limits.shm_size) {
    result.found = cat(format_bytes(limits.shm_free), " free of ", format_bytes(*limits.shm_size));
  }
  if (limits.shm_free >= min_free_shm) return result;
  if (options.backing != Backing::shm) {
    result.found += "; no problem, since domains use memfd instead";
    return result;
  }
  result.level = limits.shm_size ? Level::warning : Level::failure;
  result.remedy =
      "unset TENSORLEASE_BACKING, or provide a larger /dev/shm (docker run --shm-size=8g, or "
      "mount -o remount,size=8G /dev/shm)";
  return result;
}

CheckResult check_limit(std::string_view check, std::optional<std::uint64_t> limit,
                        const char* remedy) {
  if (!limit) return {check, Level::ok, "unlimited", {}};
  if (*limit >= min_free_shm) return {check, Level::ok, format_bytes(*limit), {}};
  return {check, Level::warning, cat(format_bytes(*limit), ", which keeps a domain small"), remedy};
}

CheckResult check_plan(const MachineLimits& limits, const DomainOptions& options) {
  try {
    const DomainPlan plan = plan_domain(options, limits);
    CheckResult result{
        "backing",
        Level::ok,
        cat(enum_name(plan.backing), ", with a capacity of ", format_bytes(plan.capacity)),
        {}};
    if (options.capacity && plan.capacity < *options.capacity) {
      result.level = Level::warning;
      result.found += cat(", not the ", format_bytes(*options.capacity), " asked for");
      result.remedy = "lower TENSORLEASE_CAPACITY, or raise the lowest of the limits above";
    }
    return result;
  } catch (const Error& error) {
    return {"backing", Level::failure, error.what(), "raise that limit"};
  }
}

CheckResult check_descriptors() {
  // A domain takes about a dozen descriptors, and up to sixteen more while it admits newcomers.
  constexpr rlim_t enough = 64;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_cur >= enough) return {"descriptors", Level::ok, cat(limit.rlim_cur), {}};
  return {"descriptors", Level::warning, cat(limit.rlim_cur, ", which leaves the program few"),
          "raise it with ulimit -n 1024"};
}

}  // namespace

std::vector<CheckResult> check_limits(const MachineLimits& limits, const DomainOptions& options) {
  return {check_shm(limits, options),
          check_limit("memory", limits.memory, "use a machine with more memory"),
          check_limit("cgroup memory", limits.cgroup_memory,
                      "raise it (docker run --memory, the pod's limits.memory, or MemoryMax=)"),
          check_limit("file size", limits.file_size, "lift it with ulimit -f unlimited"),
          check_limit("address space", limits.address_space, "lift it with ulimit -v unlimited"),
          check_plan(limits, options)};
}

int run_doctor(bool json) {
  DomainOptions options;
  CheckResult variables{"environment", Level::ok, "valid", {}};
  try {
    options = with_environment({});
    if (const auto name = environment("TENSORLEASE_DOMAIN")) {
      with_context([] { return "TENSORLEASE_DOMAIN"; }, [&name] { return Address(*name); });
    }
  } catch (const Error& error) {
    variables = {"environment", Level::failure, error.what(), "correct or unset that variable"};
  }
  std::vector<CheckResult> results = check_limits(read_usable_limits(), options);
  results.insert(results.begin(), variables);
  results.push_back(check_descriptors());
  std::ranges::move(test_host(options), std::back_inserter(results));
  std::ranges::move(test_gpus(), std::back_inserter(results));
  const bool passed = std::ranges::count(results, Level::failure, &CheckResult::level) == 0;

  if (json) {
    std::cout << to_json(results, passed);
  } else {
    for (const CheckResult& result : results) {
      const Colour colour = result.level == Level::ok        ? Colour::green
                            : result.level == Level::warning ? Colour::yellow
                                                             : Colour::red;
      std::cout << paint(result.status(), colour) << std::string(9 - result.status().size(), ' ')
                << result.check << ": " << escape(result.found) << '\n';
      if (!result.remedy.empty()) std::cout << "         remedy: " << result.remedy << '\n';
    }
  }
  return passed ? 0 : exit_failed;
}

}  // namespace tensorlease::cli
