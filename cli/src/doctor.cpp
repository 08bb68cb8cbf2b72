// SPDX-License-Identifier: Apache-2.0
#include "doctor.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <iostream>

#include "address.hpp"
#include "commands.hpp"
#include "json.hpp"
#include "output.hpp"
#include "tensorlease/cuda.hpp"
#include "tensorlease/domain.hpp"
#include "text.hpp"

namespace tensorlease::cli {

namespace {

using detail::cat;
using detail::format_bytes;
using detail::MachineLimits;
using detail::roomy_shm;
using Level = Finding::Level;

Finding judge_shm(const MachineLimits& limits, const DomainOptions& options) {
  Finding finding{"/dev/shm", Level::ok, "missing, not writable or not a tmpfs", {}};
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
    if (plan.capacity < options.capacity.value_or(0)) {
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

// Shows what reading limits cannot, such as a sandbox that refuses a system call.
Finding try_a_domain() {
  try {
    const Domain domain = Domain::open("doctor-" + detail::hex(detail::random_bytes(8)));
    const Queue queue = domain.queue("trial");
    if (!queue.try_send({{"zeros", domain.zeros({1024}, uint8)}}) || !queue.try_receive()) {
      throw Error("a message did not pass through a new queue");
    }
    return {"trial", Level::ok, "made a domain and passed a tensor through a queue", {}};
  } catch (const std::exception& error) {
    return {"trial", Level::failure, error.what(),
            "fix the problems above; in a sandbox, mount /proc and allow Unix sockets, threads "
            "and memfd_create"};
  }
}

Finding try_a_gpu(int device, const cuda::DeviceInfo& info, int driver_version) {
  Finding finding{
      "GPU",
      Level::ok,
      cat(device, " is ", info.name, " (", info.uuid, ") with ", format_bytes(info.total_bytes),
          " on CUDA ", driver_version / 1000, ".", driver_version % 1000 / 10, "; "),
      {}};
  try {
    const Domain domain = Domain::open("doctor-" + detail::hex(detail::random_bytes(8)));
    constexpr std::int64_t sent = 0x600d;
    const Tensor tensor = redeem(domain.ticket(cuda::copy(domain, &sent, sizeof sent, device)));
    if (*cuda::to_host(domain, tensor).view(int64).data<std::int64_t>() != sent) {
      throw Error("a tensor changed on its way there and back");
    }
    finding.found += "exported a tensor and read it back";
    if (!info.pool_outlives_producer) {
      finding.level = Level::warning;
      finding.found += ", but it cannot share memory by descriptor";
      finding.remedy = "keep producers alive while their GPU tensors are in use";
    }
    static_cast<void>(cuda::pin(domain.zeros({1}, uint8), device));
  } catch (const std::exception& error) {
    finding.level = Level::failure;
    finding.found += cat(finding.found.ends_with(' ') ? "" : "; ", error.what());
    finding.remedy = "check that nvidia-smi works, and that the device has free memory";
  }
  return finding;
}

// Having no GPU is no problem.
void try_gpus(std::vector<Finding>& findings) {
  cuda::DriverInfo driver;
  try {
    driver = cuda::driver_info();
  } catch (const Error& error) {
    const bool present = cuda::device_count() != 0;
    findings.push_back(
        {"GPU", present ? Level::failure : Level::ok,
         cat(present ? "" : "none, so host tensors only (", error.what(), present ? "" : ")"),
         present ? "check that nvidia-smi works" : ""});
  }
  for (int device = 0; device < std::ssize(driver.devices); ++device) {
    findings.push_back(try_a_gpu(device, driver.devices[device], driver.version));
  }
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
  std::vector<Finding> findings = judge_limits(detail::read_machine_limits(), options);
  findings.insert(findings.begin(), environment);
  findings.push_back(judge_descriptors());
  findings.push_back(try_a_domain());
  try_gpus(findings);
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
