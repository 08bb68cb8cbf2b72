// SPDX-License-Identifier: Apache-2.0
#include "inspect/doctor.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <iostream>
#include <iterator>

#include "commands.hpp"
#include "inspect/trials.hpp"
#include "json.hpp"
#include "output.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/address.hpp"

namespace tensorlease::cli {

namespace {

using detail::cat;
using detail::format_bytes;
using detail::MachineLimits;
using detail::roomy_shm;
using Level = Finding::Level;

// gVisor's /dev/shm is a roomy tmpfs, in which no nameless file can be made.
MachineLimits read_usable_limits() {
  MachineLimits limits = detail::read_machine_limits();
  if (!detail::Fd::from([] { return open(detail::shm_folder, O_TMPFILE | O_RDWR, 0600); })) {
    limits.shm_size.reset();
    limits.shm_free = 0;
  }
  return limits;
}

Finding judge_shm(const MachineLimits& limits, const DomainOptions& options) {
  Finding finding{
      "/dev/shm", Level::ok, "missing, not writable, or not a tmpfs with O_TMPFILE", {}};
  if (limits.shm_size) {
    finding.found = cat(format_bytes(limits.shm_free), " free of ", format_bytes(*limits.shm_size));
  }
  if (limits.shm_free >= roomy_shm) return finding;
  if (options.backing != Backing::shm) {
    finding.found += "; no problem, since domains use memfd instead";
    return finding;
  }
  finding.level = limits.shm_size ? Level::warning : Level::failure;
  finding.remedy =
      "unset TENSORLEASE_BACKING, or provide a larger /dev/shm (docker run --shm-size=8g, or "
      "mount -o remount,size=8G /dev/shm)";
  return finding;
}

Finding judge_limit(std::string_view check, std::optional<std::uint64_t> limit,
                    const char* remedy) {
  if (!limit) return {check, Level::ok, "unlimited", {}};
  if (*limit >= roomy_shm) return {check, Level::ok, format_bytes(*limit), {}};
  return {check, Level::warning, cat(format_bytes(*limit), ", which keeps a domain small"), remedy};
}

Finding judge_plan(const MachineLimits& limits, const DomainOptions& options) {
  try {
    const detail::Plan plan = detail::plan_domain(options, limits);
    Finding finding{
        "backing",
        Level::ok,
        cat(name_of(plan.backing), ", with a capacity of ", format_bytes(plan.capacity)),
        {}};
    if (options.capacity && plan.capacity < *options.capacity) {
      finding.level = Level::warning;
      finding.found += cat(", not the ", format_bytes(*options.capacity), " asked for");
      finding.remedy = "lower TENSORLEASE_CAPACITY, or raise the lowest of the limits above";
    }
    return finding;
  } catch (const Error& error) {
    return {"backing", Level::failure, error.what(), "raise that limit"};
  }
}

Finding judge_descriptors() {
  // A domain takes about a dozen, and up to sixteen more while it admits newcomers.
  constexpr rlim_t enough = 64;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_cur >= enough) return {"descriptors", Level::ok, cat(limit.rlim_cur), {}};
  return {"descriptors", Level::warning, cat(limit.rlim_cur, ", which leaves the program few"),
          "raise it with ulimit -n 1024"};
}

}  // namespace

std::vector<Finding> judge_limits(const MachineLimits& limits, const DomainOptions& options) {
  return {judge_shm(limits, options),
          judge_limit("memory", limits.memory, "use a machine with more memory"),
          judge_limit("cgroup memory", limits.cgroup_memory,
                      "raise it (docker run --memory, the pod's limits.memory, or MemoryMax=)"),
          judge_limit("file size", limits.file_size, "lift it with ulimit -f unlimited"),
          judge_limit("address space", limits.address_space, "lift it with ulimit -v unlimited"),
          judge_plan(limits, options)};
}

int run_doctor(bool json) {
  DomainOptions options;
  Finding environment{"environment", Level::ok, "valid", {}};
  try {
    options = detail::with_environment({});
    if (const auto name = detail::environment("TENSORLEASE_DOMAIN")) {
      detail::with_context([] { return "TENSORLEASE_DOMAIN"; },
                           [&name] { return detail::Address(*name); });
    }
  } catch (const Error& error) {
    environment = {"environment", Level::failure, error.what(), "correct or unset that variable"};
  }
  std::vector<Finding> findings = judge_limits(read_usable_limits(), options);
  findings.insert(findings.begin(), environment);
  findings.push_back(judge_descriptors());
  std::ranges::move(try_the_host(options), std::back_inserter(findings));
  std::ranges::move(try_gpus(), std::back_inserter(findings));
  const bool passed = std::ranges::count(findings, Level::failure, &Finding::level) == 0;

  if (json) {
    std::cout << to_json(findings, passed);
  } else {
    for (const Finding& finding : findings) {
      const Colour colour = finding.level == Level::ok        ? Colour::green
                            : finding.level == Level::warning ? Colour::yellow
                                                              : Colour::red;
      std::cout << paint(finding.status(), colour) << std::string(9 - finding.status().size(), ' ')
                << finding.check << ": " << detail::escape(finding.found) << '\n';
      if (!finding.remedy.empty()) std::cout << "         remedy: " << finding.remedy << '\n';
    }
  }
  return passed ? 0 : exit_failed;
}

}  // namespace tensorlease::cli
