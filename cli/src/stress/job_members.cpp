// SPDX-License-Identifier: Apache-2.0
// Matches a job's descendants with the records of the domain's members.
#include "stress/job_members.hpp"

#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <cinttypes>
#include <cstdio>

#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::cli {

JobMembers::JobMembers(const Job& job, const Domain& domain)
    : job_(job), subreaper_(job.subreaper()) {
  struct stat file {};
  if (fstat(detail::DomainState::of(domain).member().region().fd(), &file) != 0) {
    detail::throw_system_error("cannot identify the domain's file", errno);
  }
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), " %02x:%02x %" PRIu64 " ", major(file.st_dev),
                minor(file.st_dev), std::uint64_t{file.st_ino});
  file_ = text.data();
}

std::vector<JobMember> JobMembers::find(const Stats& stats) const {
  std::vector<JobMember> found;
  if (!subreaper_) return found;
  for (Process& process : subreaper_->descendants()) {
    if (process.name() == "tensorlease") continue;
    // A member in another pid namespace may have the same pid, so only the mapping is proof.
    const auto member = std::ranges::find(stats.members, process.own_pid(), &MemberStats::pid);
    if (member == stats.members.end() || process.read("maps").find(file_) == std::string::npos) {
      continue;
    }
    const bool is_first = process.pid_for(self_) == job_.first_pid();
    found.push_back({std::move(process), *member, is_first});
  }
  return found;
}

}  // namespace tensorlease::cli
