// SPDX-License-Identifier: Apache-2.0
// The `run` subcommand, which keeps a domain open around a job and then ends as its command did.
#include <sys/prctl.h>

#include "commands.hpp"
#include "run/job.hpp"
#include "tensorlease/core/machine.hpp"
#include "tensorlease/domain.hpp"
#include "tensorlease/ipc/address.hpp"

namespace tensorlease::cli {

namespace {

std::string choose_domain(const RunOptions& options) {
  const auto named = options.domain ? options.domain : detail::environment("TENSORLEASE_DOMAIN");
  if (!named) return new_domain_name("run");
  // A path is made absolute, since the command may change its folder.
  return detail::with_context(detail::cannot("open domain", *named),
                              [&named] { return detail::Address(*named).name(); });
}

Outcome run_job(const JobOptions& options) {
  Job job(options);
  const Domain domain = Domain::open(options.domain);
  job.start();
  while (!job.is_over()) job.wait(Timeout::max());
  return job.outcome().value();
}

// A shell leaves a loop only if the command died of SIGINT, so an exit status would not do. The
// first process of a pid namespace survives this call.
void die_of(int number) {
  prctl(PR_SET_DUMPABLE, 0);  // A core of this process would overwrite the command's.
  signal(number, SIG_DFL);
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, number);
  pthread_sigmask(SIG_UNBLOCK, &set, nullptr);
  raise(number);
}

}  // namespace

int run_command(const RunOptions& options, const UserCommand& command) {
  const Outcome outcome =
      run_job({.command = command, .domain = choose_domain(options), .restarts = options.restarts});
  if (outcome.signal != 0) die_of(outcome.signal);
  return outcome.status();
}

}  // namespace tensorlease::cli
