// SPDX-License-Identifier: Apache-2.0
// The subreaper, which starts and restarts the command, signals it, and ends its orphans.
//
// It signals only its own children, before it has waited for them, so no pid can have been reused.
#include "run/subreaper.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <map>
#include <set>

namespace tensorlease::cli {

namespace {

using namespace std::chrono_literals;
using detail::cat;
using detail::Fd;
using detail::quote;
using Clock = std::chrono::steady_clock;

constexpr int exit_not_executable = 126;
constexpr int exit_not_found = 127;

// A sender that signals each process in turn gets this long to reach the subreaper as well.
constexpr Timeout signal_delay = 50ms;
// Orphans get this long to end by themselves, and then one of the two periods after SIGTERM.
constexpr Timeout orphan_delay = 100ms;
constexpr Timeout grace_before_restart = 2s;
constexpr Timeout grace_at_the_end = 10s;
constexpr Timeout scan_period = 50ms;

void say(const std::string& text) { std::cerr << cat("tensorlease: ", text, "\n"); }

// The subreaper takes a signal that reaches it for one that has reached the command too. So
// `pkill tensorlease` must not find it.
void rename_process(std::span<char*> arguments) {
  constexpr std::string_view name = "subreaper";
  prctl(PR_SET_NAME, name.data());
  const std::size_t room = std::strlen(arguments.front());
  for (char* argument : arguments) std::memset(argument, 0, std::strlen(argument));
  name.copy(arguments.front(), room);
}

sigset_t watched_signals() {
  sigset_t set = passed_signals();
  sigaddset(&set, SIGCHLD);
  return set;
}

class Subreaper {
 public:
  Subreaper(const JobOptions& options, Fd socket) : options_(options), socket_(std::move(socket)) {}

  void run() {
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) {
      detail::throw_system_error("cannot become a subreaper", errno);
    }
    rename_process(options_.command.all_arguments);
    setenv("TENSORLEASE_DOMAIN", options_.domain.c_str(), 1);
    unsetenv(let_finish_variable);
    while (!may_start_ && !must_end_) wait(Timeout::max());
    if (must_end_) return;

    run_with_restarts();
    tell({.pid = last_pid_, .outcome = outcome_});
    while (options_.keeps_orphans && !must_end_) wait(Timeout::max());
    if (outcome_.status() != 0 || must_end_) end_children(grace_at_the_end);
    let_children_finish();
  }

 private:
  [[nodiscard]] bool may_restart() const { return !must_end_ && ending_signal_ == 0; }

  void run_with_restarts() {
    Timeout pause{0};
    for (std::uint64_t restart = 1;; ++restart) {
      const Clock::time_point start = Clock::now();
      start_command();
      while (command_ != 0 && !must_end_) wait(Timeout::max());
      if (command_ != 0) end_children(grace_at_the_end);
      if (outcome_.status() == 0 || !outcome_.started || !may_restart()) return;
      const std::string failure = cat(quote(program_), " ", outcome_.describe());
      if (restart > options_.restarts) {
        if (options_.restarts != 0) say(cat(failure, "; no restart is left"));
        return;
      }
      say(cat(failure, "; restart ", restart, " of ", options_.restarts));

      pause = Clock::now() - start < 1s ? std::clamp<Timeout>(2 * pause, 100ms, 2s) : Timeout{0};
      const Clock::time_point resume = Clock::now() + pause;
      end_children(grace_before_restart);
      do {
        wait(resume - Clock::now());
      } while (may_restart() && Clock::now() < resume);
      if (ending_signal_ != 0) outcome_ = {.signal = ending_signal_};
      if (!may_restart()) return;
    }
  }

  void start_command() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) detail::throw_system_error("cannot make a pipe", errno);
    const Fd errors = Fd::from([&ends] { return ends[0]; });
    Fd writer = Fd::from([&ends] { return ends[1]; });
    writer.let_children_inherit();
    const pid_t parent = getpid();
    const pid_t pid = fork();
    if (pid < 0) detail::throw_system_error("cannot start a process", errno);
    if (pid == 0) execute(parent, writer);

    // The signals that came before the fork did not reach the command.
    for (const int number : signals_.wait(Fd(), Timeout{0})) note_request_to_end(number);
    seen_.clear();
    writer = Fd();
    if (int error = 0; read(errors.get(), &error, sizeof error) > 0) {
      waitpid(pid, nullptr, 0);
      say(cat("cannot run ", quote(program_), ": ", std::strerror(error)));
      outcome_ = {.exit_code = error == ENOENT ? exit_not_found : exit_not_executable,
                  .started = false};
      return;
    }
    command_ = last_pid_ = pid;
    tell({.pid = pid, .outcome = std::nullopt});
    reap();
  }

  [[noreturn]] void execute(pid_t parent, const Fd& errors) const {
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(exit_failed);
    if (options_.output_to_stderr) dup2(STDERR_FILENO, STDOUT_FILENO);
    std::vector<std::string> words = options_.command.words;
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, nullptr);
    execvp(program_.c_str(), arguments.data());
    const int error = errno;
    _exit(write(errors.get(), &error, sizeof error) > 0 ? exit_not_found : exit_not_executable);
  }

  void tell(const JobNews& news) const {
    // The start of each of many restarts must not wait for a reader that is stopped.
    send(socket_.get(), &news, sizeof news, MSG_NOSIGNAL | (news.outcome ? 0 : MSG_DONTWAIT));
  }

  // Waits for one event, and handles all that have happened.
  void wait(Timeout timeout) {
    for (const auto& [number, time] : due_)
      timeout = std::min<Timeout>(timeout, time - Clock::now());
    for (const int number : signals_.wait(socket_, timeout)) {
      seen_[number] = Clock::now();
      note_request_to_end(number);
    }
    read_requests();
    reap();
    pass_signals_on();
  }

  void note_request_to_end(int number) {
    if (asks_to_end(number)) ending_signal_ = number;
  }

  void read_requests() {
    while (socket_) {
      int request = end_request;
      const ssize_t size = recv(socket_.get(), &request, sizeof request, MSG_DONTWAIT);
      if (size < 0 && errno == EAGAIN) return;
      if (size <= 0) socket_ = Fd();
      may_start_ |= request == start_request;
      must_end_ |= request == end_request;
      if (request <= 0) continue;
      due_.try_emplace(request, Clock::now() + signal_delay);
      note_request_to_end(request);
    }
  }

  void reap() {
    int status = 0;
    pid_t pid = 0;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
      if (pid != command_) continue;
      outcome_ = Outcome::of(status);
      command_ = 0;
    }
    has_children_ = pid == 0;
  }

  // A signal for the whole process group, such as a terminal's Ctrl-C, has reached the command
  // already. Its sender does not say so, but only such a signal reaches the subreaper as well.
  void pass_signals_on() {
    const Clock::time_point now = Clock::now();
    std::erase_if(due_, [&](const auto& entry) {
      const auto& [number, time] = entry;
      if (time > now) return false;
      const auto seen = seen_.extract(number);
      const bool was_for_group = seen && time - seen.mapped() < 2s;
      if (command_ != 0 && !(was_for_group && getpgid(command_) == getpgrp())) {
        kill(command_, number);
      }
      return true;
    });
  }

  [[nodiscard]] std::vector<Process> children() {
    reap();
    return has_children_ ? self_.children() : std::vector<Process>();
  }

  [[nodiscard]] std::string describe(const Process& child) const {
    return cat("pid ", child.pid_for(self_), " (", quote(child.name()), ")");
  }

  // Ends every descendant that need not finish. Each one's children become ours as it ends.
  void end_children(Timeout grace) {
    const Clock::time_point start = Clock::now() + (command_ == 0 ? orphan_delay : Timeout{0});
    std::set<pid_t> asked;
    std::set<pid_t> out_of_reach;
    for (bool any = true; any;) {
      any = false;
      for (const Process& child : children()) {
        const pid_t pid = child.pid_for(self_);
        if (out_of_reach.contains(pid) || (pid != command_ && child.must_finish())) continue;
        any = true;
        if (Clock::now() < start) continue;
        if (asked.insert(pid).second) {
          if (kill(pid, SIGTERM) != 0) {
            say(cat("cannot end ", describe(child), ": ", std::strerror(errno)));
            out_of_reach.insert(pid);
          } else if (pid != command_ && !child.was_zombie()) {
            say(cat("ending ", describe(child), ", which the command left behind"));
          }
          kill(pid, SIGCONT);
        }
        if (Clock::now() >= start + grace) kill(pid, SIGKILL);
      }
      if (any) wait(scan_period);
    }
  }

  // Waits for the children that must finish, since a container or a batch job ends with `run`.
  void let_children_finish() {
    const Clock::time_point start = Clock::now();
    for (bool has_said = false; !has_said || ending_signal_ == 0; wait(5 * scan_period)) {
      std::vector<Process> waited = children();
      std::erase_if(waited, [](const Process& child) { return !child.must_finish(); });
      if (waited.empty()) return;
      // `stress` may have been killed while it had one of them stopped.
      for (const Process& child : waited) kill(child.pid_for(self_), SIGCONT);
      if (has_said || Clock::now() - start < 1s) continue;
      say(cat("waiting for ", describe(waited.front()), " to finish"));
      has_said = true;
      ending_signal_ = 0;
    }
  }

  const JobOptions& options_;
  const std::string& program_ = options_.command.words.front();
  Fd socket_;
  const Process self_ = Process::self();
  const SignalReader signals_{watched_signals()};

  pid_t command_ = 0;  // This is 0 unless the command's first process has yet to be waited for.
  pid_t last_pid_ = 0;
  Outcome outcome_{.exit_code = exit_failed};
  bool has_children_ = false;
  bool may_start_ = false;
  bool must_end_ = false;
  int ending_signal_ = 0;
  std::map<int, Clock::time_point> due_;   // These are the signals to pass on, and when.
  std::map<int, Clock::time_point> seen_;  // These signals have reached the subreaper itself.
};

}  // namespace

void run_subreaper(const JobOptions& options, Fd socket) {
  try {
    Subreaper(options, std::move(socket)).run();
  } catch (const std::exception& error) {
    say(detail::escape(error.what()));
    _exit(exit_failed);
  }
  _exit(0);
}

}  // namespace tensorlease::cli
