// SPDX-License-Identifier: Apache-2.0
// Forks the subreaper, sends it requests and reads its news.
#include "run/job.hpp"

#include <sys/socket.h>
#include <sys/wait.h>

#include <cstring>

#include "run/subreaper.hpp"
#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/core/machine.hpp"

namespace tensorlease::cli {

using detail::cat;
using detail::Fd;

std::string new_domain_name(const char* prefix) {
  return cat(prefix, "-", getpid(), "-", detail::hex(detail::random_bytes(4)));
}

std::string Outcome::describe() const {
  if (!started) return "could not be started";
  if (signal == 0) return cat("exited with status ", exit_code);
  return cat("was ended by signal ", signal, " (", strsignal(signal), ")");
}

Outcome Outcome::of(int wait_status) {
  if (WIFSIGNALED(wait_status)) return {.signal = WTERMSIG(wait_status)};
  return {.exit_code = WEXITSTATUS(wait_status)};
}

Job::Job(const JobOptions& options) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    detail::throw_system_error("cannot create a socket", errno);
  }
  socket_ = Fd::from([&ends] { return ends[0]; });
  Fd other_end = Fd::from([&ends] { return ends[1]; });
  other_end.let_children_inherit();

  // If SIGCHLD were ignored, the kernel would discard the exit status of each child.
  ::signal(SIGCHLD, SIG_DFL);
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const detail::Finally unblock([&previous] { pthread_sigmask(SIG_SETMASK, &previous, nullptr); });
  subreaper_ = fork();
  if (subreaper_ < 0) detail::throw_system_error("cannot start a process", errno);
  if (subreaper_ == 0) run_subreaper(options, std::move(other_end));
}

Job::~Job() {
  socket_ = Fd();
  if (!is_over()) waitpid(subreaper_, nullptr, 0);
}

void Job::request(int what) { send(socket_.get(), &what, sizeof what, MSG_NOSIGNAL); }

void Job::start() {
  signals_.emplace(passed_signals());
  request(start_request);
}

void Job::end() { request(end_request); }

void Job::wait(Timeout timeout) {
  for (const int number : signals_.value().wait(socket_, timeout)) {
    was_interrupted_ |= asks_to_end(number);
    request(number);
  }
  while (!is_over()) {
    JobNews news;
    const ssize_t size = recv(socket_.get(), &news, sizeof news, MSG_DONTWAIT);
    // A subreaper that exits with unread requests causes one error, which comes before its news.
    if (size < 0 && errno == ECONNRESET) continue;
    if (size < 0) return;
    if (size > 0) {
      first_pid_ = news.pid;
      outcome_ = news.outcome;
      continue;
    }
    int status = 0;
    waitpid(std::exchange(subreaper_, 0), &status, 0);
    // The kernel kills the command together with the subreaper.
    if (!outcome_) outcome_ = Outcome::of(status);
  }
}

std::optional<Process> Job::subreaper() const {
  const Process self = Process::self();
  for (Process& child : self.children()) {
    if (child.pid_for(self) == subreaper_) return std::move(child);
  }
  return std::nullopt;
}

}  // namespace tensorlease::cli
