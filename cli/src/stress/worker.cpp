// SPDX-License-Identifier: Apache-2.0
// The loop of a worker's threads, and the operations that they mix into it.
#include "stress/worker.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "output.hpp"
#include "stress/audit.hpp"
#include "stress/routes.hpp"
#include "tensorlease/cuda.hpp"

namespace tensorlease::cli {

namespace {

void wait_for_forks(const Storm& storm, int flags) {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, flags)) > 0;) check_exit(storm, pid, status);
}

// The loop of one thread of a worker.
class WorkerThread {
 public:
  WorkerThread(Storm& storm, const Domain& domain, const Routes& routes, const RouteUser& user)
      : storm_(storm), domain_(domain), user_(user) {
    for (const std::unique_ptr<Route>& route : routes) {
      const Role role = storm.role_of(user.worker);
      if (route->is_sender(role)) outputs_.insert(outputs_.end(), route->weight(), route.get());
      if (route->is_receiver(role)) inputs_.insert(inputs_.end(), route->weight(), route.get());
    }
  }

  void run() {
    own_thread = &user_.thread;
    for (Phase phase{}; (phase = storm_.shared->phase) != Phase::finishing; ++user_.thread.steps) {
      user_.thread.activity = phase == Phase::paused ? Activity::paused : Activity::working;
      try {
        if (phase == Phase::paused) {
          std::this_thread::sleep_for(2 * user_.longest_wait);
        } else {
          pass_tensors();
          do_rare_operations();
        }
      } catch (const std::exception&) {
        storm_.record_exception();
      }
    }
  }

 private:
  static constexpr std::size_t max_kept = 4;

  Route& pick(const std::vector<Route*>& routes) {
    return *routes[user_.random.below(routes.size())];
  }

  CheckedTensor make(std::uint64_t most) {
    const std::uint64_t size = user_.random.spread(storm_.options.min_size, most);
    return {domain_, size, user_.random.next(), storm_.shared->corrupt};
  }

  CheckedTensors produce() {
    CheckedTensors tensors;
    // A dozen tensors do not fit in a queue's cell.
    std::uint64_t count = user_.random.one_in(16) ? user_.random.below(13) : 1;
    for (; count > 0; --count) tensors.push_back(make(storm_.options.max_size));
    return tensors;
  }

  void pass_tensors() {
    std::optional<CheckedTensors> tensors =
        inputs_.empty() ? produce() : pick(inputs_).receive(user_);
    if (!tensors) return;
    if (!outputs_.empty()) {
      // Sending a tensor many times gives a storage more holds than its slot has words.
      std::uint64_t sends = user_.random.one_in(64) ? 12 : 1;
      for (int tries = 0; sends > 0 && tries < 16; ++tries, ++user_.thread.steps) {
        if (pick(outputs_).send(user_, *tensors)) --sends;
      }
    }
    // Keeping some tensors gives their memory time to be wrongly reused.
    if (tensors->empty() || !user_.random.one_in(4)) return;
    if (kept_.size() < max_kept) return kept_.push_back(std::move(tensors->back()));
    kept_[user_.random.below(max_kept)] = std::move(tensors->back());
  }

  void do_rare_operations() {
    if (user_.random.one_in(2000)) fork_while_holding();
    if (user_.random.one_in(10000)) trim();
    if (user_.random.one_in(10000)) reserve();
    if (!storm_.options.cache_only && user_.random.one_in(2000)) grow_scratch_queue();
  }

  // Forks a child that checks its inherited tensors after the parent has dropped them or died.
  void fork_while_holding() {
    wait_for_forks(storm_, WNOHANG);
    user_.thread.activity = Activity::forking;
    CheckedTensors tensors = std::exchange(kept_, {});
    tensors.push_back(make(storm_.options.max_size));
    // A child cannot use the GPU tensors that it inherits.
    std::erase_if(tensors,
                  [](const CheckedTensor& item) { return item.tensor().storage().on_device(); });
    const pid_t parent = getpid();
    const std::uint64_t forks = user_.thread.forks;
    const pid_t child = fork();
    if (child < 0) detail::throw_system_error("cannot fork", errno);
    if (child == 0) {
      // The child must be able to outlive its parent, but not for long.
      alarm(static_cast<unsigned>(storm_.options.patience) + 1);
      while (user_.thread.forks == forks && getppid() == parent) {
        std::this_thread::sleep_for(microseconds(500));
      }
      std::this_thread::sleep_for(microseconds(user_.random.spread(100, 10'000)));
      for (CheckedTensor& item : tensors) item.check();
      ++storm_.shared->forks;
      _exit(0);
    }
    tensors.clear();
    ++user_.thread.forks;
  }

  void trim() {
    user_.thread.activity = Activity::trimming;
    cuda::collect(domain_, Timeout{0});
    domain_.trim();
    ++storm_.shared->trims;
  }

  void reserve() {
    user_.thread.activity = Activity::trimming;
    domain_.reserve(storm_.options.max_size);
  }

  // Covers two cases that the routes rarely or never reach: a queue that grows, and a queue that
  // ends while it has messages.
  void grow_scratch_queue() {
    constexpr std::uint64_t count = 40;
    const Queue queue = domain_.queue(cat("scratch-", user_.random.next()),
                                      {.capacity = Queue::unbounded, .temporary = true});
    CheckedTensors tensors;
    tensors.push_back(make(storm_.options.min_size));
    for (std::uint64_t id = 0; id < count; ++id) queue.send(pack(id, tensors, 0));
    for (std::uint64_t id = 0; id < count - 4; ++id) {
      const std::optional<Message> message = queue.try_receive();
      if (!message || id_of(*message) != id) throw Error("a queue lost its order while it grew");
      unpack(*message, storm_.shared->corrupt);
    }
  }

  Storm& storm_;
  const Domain& domain_;
  RouteUser user_;
  std::vector<Route*> inputs_;
  std::vector<Route*> outputs_;
  CheckedTensors kept_;
};

}  // namespace

void run_worker(Storm& storm, std::uint32_t worker, const FaultPlan& plan) {
  inject_faults(storm, storm.workers[worker], plan);
  const Domain domain = Domain::join(storm.domain_name, from_seconds(storm.options.patience));
  storm.workers[worker].member = DomainAuditor(domain).self();
  std::optional<GpuMode> gpu_mode;
  if (storm.options.cuda) gpu_mode.emplace(domain, storm.shared->gpu);
  const Routes routes = open_routes(storm, domain);

  // Waits are longer when there are more threads, or their polling would leave no time for work.
  const std::int64_t count = storm.options.workers() * storm.options.threads;
  const Timeout longest_wait = std::min<Timeout>(microseconds(count * (32 + count)),
                                                 from_seconds(storm.options.patience) / 20);
  const std::span<ThreadState> threads = storm.threads_of(storm.workers[worker]);
  const auto work = [&](std::size_t index) {
    const RouteUser user{worker, threads[index], Random(plan.seed + index), longest_wait,
                         worker * threads.size() + index};
    WorkerThread(storm, domain, routes, user).run();
  };
  for (ThreadState& thread : threads) thread.activity = Activity::working;
  std::vector<std::jthread> others;
  try {
    for (std::size_t thread = 1; thread < threads.size(); ++thread)
      others.emplace_back(work, thread);
  } catch (const std::system_error& error) {
    storm.fail(storm.shared->errors, "cannot start a thread: ", error.what());
  }
  work(0);
  others.clear();  // This joins the threads.
  wait_for_forks(storm, 0);
}

void check_exit(const Storm& storm, pid_t pid, int status) {
  if (status == 0) return;
  storm.fail(storm.shared->errors,
             WIFSIGNALED(status)
                 ? cat("pid ", pid, " died of signal ", WTERMSIG(status), ", unplanned")
                 : cat("pid ", pid, " ended with status ", WEXITSTATUS(status)));
}

}  // namespace tensorlease::cli
