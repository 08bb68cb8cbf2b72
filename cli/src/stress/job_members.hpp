// SPDX-License-Identifier: Apache-2.0
// Finds the members of a domain among the processes of a user's command.
#pragma once

#include <string>
#include <vector>

#include "run/job.hpp"
#include "tensorlease/domain.hpp"

namespace tensorlease::cli {

struct JobMember {
  Process process;
  MemberStats stats;
  bool is_first = false;  ///< The member is the command's first process.
};

/// The members that descend from a job, apart from any `tensorlease run`.
class JobMembers {
 public:
  JobMembers(const Job& job, const Domain& domain);

  /// Searches the job's processes for the members in `stats`, in the order of their pids.
  [[nodiscard]] std::vector<JobMember> find(const Stats& stats) const;

 private:
  const Job& job_;
  const Process self_ = Process::self();
  std::optional<Process> subreaper_;
  std::string file_;  // This is the domain's file, as a line of /proc/PID/maps names it.
};

}  // namespace tensorlease::cli
