// SPDX-License-Identifier: Apache-2.0
// This file starts, pins and stops the worker processes of a benchmark.
#include "support/process.hpp"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <list>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace bench {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto workers_limit = 120s;
constexpr auto stop_limit = 10s;

sigset_t awaited_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGCHLD}) sigaddset(&signals, signal);
  return signals;
}

cpu_set_t cpu_set(Cores cores) {
  cpu_set_t allowed;
  check_call(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity");
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  check(cpus.size() >= 2, "the benchmarks need two cores, and this process may use only one");
  cpu_set_t chosen;
  CPU_ZERO(&chosen);
  if (cores != Cores::second) CPU_SET(cpus[0], &chosen);
  if (cores != Cores::first) CPU_SET(cpus[1], &chosen);
  return chosen;
}

bool succeeded(Child& child) {
  const auto status = child.status();
  if (!status || *status == 0) return status.has_value();
  throw std::runtime_error(WIFSIGNALED(*status)
                               ? "a worker died of signal " + std::to_string(WTERMSIG(*status))
                               : "a worker reported an error");
}

}  // namespace

void check(bool ok, const char* failure) {
  if (!ok) throw std::runtime_error(failure);
}

void check_call(bool ok, const char* call) {
  if (!ok) throw std::system_error(errno, std::generic_category(), call);
}

std::string unique_name() {
  static int count = 0;
  return "tensorlease-bench-" + std::to_string(getpid()) + "-" + std::to_string(count++);
}

void defer_interrupts() {
  const sigset_t signals = awaited_signals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void await_event(std::chrono::milliseconds limit) {
  const sigset_t signals = awaited_signals();
  const timespec timeout{limit / 1s, (limit % 1s) / 1ns};
  const int signal = sigtimedwait(&signals, nullptr, &timeout);
  if (signal > 0 && signal != SIGCHLD) throw Interrupted{signal};
}

Child::Child(const std::function<void()>& body, int stop_signal) : stop_signal_(stop_signal) {
  const pid_t parent = getpid();
  pid_ = fork();
  check_call(pid_ >= 0, "fork");
  if (pid_ > 0) return;

  prctl(PR_SET_PDEATHSIG, stop_signal);
  if (getppid() != parent) _exit(1);
  dup2(STDERR_FILENO, STDOUT_FILENO);  // Standard output is reserved for rows.
  try {
    body();
  } catch (const std::exception& error) {
    std::cerr << "bench: " << error.what() << '\n';
    _exit(1);
  }
  // `_exit` would skip the static destructor in which iceoryx disconnects from its daemon.
  std::exit(0);  // NOLINT(concurrency-mt-unsafe)
}

Child::~Child() {
  if (status()) return;
  kill(pid_, stop_signal_);
  const auto deadline = Clock::now() + stop_limit;
  while (!status()) {
    if (Clock::now() > deadline) kill(pid_, SIGKILL);
    std::this_thread::sleep_for(5ms);
  }
}

std::optional<int> Child::status() {
  int status = 0;
  if (!status_ && waitpid(pid_, &status, WNOHANG) == pid_) status_ = status;
  return status_;
}

void run_workers(const std::vector<Worker>& workers) {
  std::list<Child> children;
  for (const auto& worker : workers) {
    const cpu_set_t cpus = cpu_set(worker.cores);
    children.emplace_back(
        [&] {
          check_call(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "sched_setaffinity");
          worker.body();
        },
        SIGKILL);
  }
  const auto deadline = Clock::now() + workers_limit;
  while (!children.empty()) {
    if (Clock::now() > deadline) {
      throw std::runtime_error("the workers did not finish in " +
                               std::to_string(workers_limit.count()) + " s");
    }
    await_event(1s);
    children.remove_if(succeeded);
  }
}

}  // namespace bench
