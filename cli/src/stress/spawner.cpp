// SPDX-License-Identifier: Apache-2.0
// The spawner's loop, which keeps the workers running and sends them their signals.
#include "stress/spawner.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "stress/routes.hpp"
#include "stress/worker.hpp"

namespace tensorlease::cli {

namespace {

constexpr Clock::time_point never = Clock::time_point::max();

template <typename Body>
pid_t start_process(const Storm& storm, Body body) {
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) detail::throw_system_error("cannot start a process", errno);
  if (pid > 0) return pid;
  try {
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(1);
    body();
  } catch (const std::exception&) {
    storm.record_exception();
  }
  _exit(0);
}

// Uses a domain once, so that the workers inherit bound symbols instead of each binding them anew.
void warm_up(const Storm& storm) {
  const Domain domain =
      Domain::open("before-" + storm.domain_name, {.capacity = detail::chunk_size});
  const Queue queue = domain.queue("warm-up");
  queue.send({{"tensor", redeem(domain.ticket(domain.empty({1}, uint8)))}});
  static_cast<void>(queue.try_receive());
}

// This loop signals only children that it has not yet waited for, so their pids cannot have been
// reused.
class SpawnerLoop {
 public:
  explicit SpawnerLoop(Storm& storm)
      : storm_(storm), random_(storm.options.seed.value()), timers_(storm.workers.size()) {}

  void run() {
    sigset_t child_changed;
    sigemptyset(&child_changed);
    sigaddset(&child_changed, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child_changed, nullptr);
    // A worker's children can outlive it, and this process must then wait for them.
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    // The supervisor ends this phase once the domain exists.
    while (shared_.phase == Phase::starting) std::this_thread::sleep_for(milliseconds(1));

    while (poll_children() || shared_.phase != Phase::finishing) {
      for (std::uint32_t worker = 0; worker < timers_.size(); ++worker) manage_worker(worker);
      stop_random_worker();
      const timespec tick{0, 2'000'000};
      sigtimedwait(&child_changed, nullptr, &tick);
    }
  }

 private:
  struct Timers {
    Clock::time_point kill_at = never;
    Clock::time_point continue_at = never;
  };

  void manage_worker(std::uint32_t index) {
    WorkerState& worker = storm_.workers[index];
    Timers& timers = timers_[index];
    if (worker.pid == 0) {
      if (shared_.phase != Phase::finishing) start_worker(index);
      return;
    }
    const Clock::time_point now = Clock::now();
    if (now >= timers.kill_at && shared_.phase == Phase::running) {
      worker.killed_at = now;
      worker.kill_method = KillMethod::from_outside;
      ::kill(worker.pid, SIGKILL);
      timers = {};
    } else if (now >= timers.continue_at) {
      ::kill(worker.pid, SIGCONT);
      timers.continue_at = never;
    }
  }

  void stop_random_worker() {
    if (shared_.phase != Phase::running || Clock::now() < next_stop_) return;
    next_stop_ = Clock::now() + milliseconds(random_.below(100));
    const pid_t pid = storm_.workers[random_.below(timers_.size())].pid;
    if (pid != 0) ::kill(pid, SIGSTOP);
  }

  FaultPlan draw_fault_plan() {
    FaultPlan plan{.seed = random_.next()};
    if (!storm_.options.with_kills()) return plan;
    constexpr std::array methods{KillMethod::in_window, KillMethod::in_window, KillMethod::by_timer,
                                 KillMethod::from_outside};
    plan.kill_method = methods.at(random_.below(methods.size()));
    // Some workers die while they join, most after some dozens of messages, and a few much later.
    const std::uint64_t span = random_.one_in(8) ? 16 : random_.one_in(64) ? 20'000 : 1000;
    // Starting CUDA takes many windows, and much time.
    plan.windows = static_cast<std::int64_t>(random_.below(storm_.options.cuda ? 32 * span : span));
    return plan;
  }

  void start_worker(std::uint32_t index) {
    WorkerState& worker = storm_.workers[index];
    for (ThreadState& thread : storm_.threads_of(worker)) {
      thread.activity = Activity::joining;
      ++thread.steps;
    }
    worker.member = detail::HoldWord();
    worker.kill_method = KillMethod::none;
    const FaultPlan plan = draw_fault_plan();
    timers_[index] = {};
    if (plan.kill_method == KillMethod::from_outside) {
      timers_[index].kill_at = Clock::now() + microseconds(3 * timers_.size() * plan.windows);
    }
    worker.pid = start_process(storm_, [&] { run_worker(storm_, index, plan); });
  }

  // Handles every child that has stopped or ended. Returns false once there is no child.
  bool poll_children() {
    int status = 0;
    pid_t pid = 0;
    while ((pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0) {
      const auto worker = std::ranges::find_if(
          storm_.workers, [pid](const WorkerState& other) { return other.pid == pid; });
      const auto index = static_cast<std::uint32_t>(worker - storm_.workers.begin());
      if (worker == storm_.workers.end()) {
        if (!WIFSTOPPED(status)) check_exit(storm_, pid, status);
      } else if (WIFSTOPPED(status)) {
        ++shared_.stops;
        // A few stops outlast the runtime's sweep.
        const std::uint64_t pause = random_.one_in(256) ? 300'000 : random_.spread(100, 4000);
        timers_[index].continue_at = Clock::now() + microseconds(pause);
      } else {
        const bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
        killed && worker->kill_method != KillMethod::none ? count_kill(*worker)
                                                          : check_exit(storm_, pid, status);
        account_for_dead_worker(storm_, index);
        worker->pid = 0;
      }
    }
    return pid == 0;
  }

  void count_kill(WorkerState& worker) {
    for (std::size_t activity = 0; activity < shared_.kills_while.size(); ++activity) {
      shared_.kills_while.at(activity) += std::ranges::any_of(
          storm_.threads_of(worker),
          [&](ThreadState& thread) { return thread.activity == Activity(activity); });
    }
    shared_.kills_in_caches += std::ranges::any_of(
        storm_.threads_of(worker),
        [](ThreadState& thread) { return thread.activity >= Activity::reading; });
    if (worker.kill_method == KillMethod::in_window) ++shared_.kills_in_windows;
    ++shared_.kills;

    // A worker that has not joined holds nothing, so there is no recovery to time.
    if (!worker.member.load()) return;
    while (shared_.killed_end - shared_.killed_begin == shared_.killed.size()) {
      std::this_thread::sleep_for(milliseconds(1));
    }
    shared_.killed.at(shared_.killed_end % shared_.killed.size()) = {worker.member,
                                                                     worker.killed_at};
    ++shared_.killed_end;
  }

  Storm& storm_;
  SharedState& shared_ = storm_.shared.front();
  Random random_;
  std::vector<Timers> timers_;
  Clock::time_point next_stop_;
};

}  // namespace

Spawner::Spawner(Storm& storm) : storm_(storm) {
  // If SIGCHLD were ignored, the kernel would discard the exit status of each child.
  signal(SIGCHLD, SIG_DFL);
  pid_ = start_process(storm, [&storm] {
    // These signals reach the whole process group, and it is for the supervisor to end the storm.
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    warm_up(storm);
    SpawnerLoop(storm).run();
  });
}

bool Spawner::has_ended() {
  int status = 0;
  if (pid_ != 0 && waitpid(pid_, &status, WNOHANG) == pid_) {
    check_exit(storm_, std::exchange(pid_, 0), status);
  }
  return pid_ == 0;
}

void Spawner::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
}

}  // namespace tensorlease::cli
