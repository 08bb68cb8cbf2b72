// SPDX-License-Identifier: Apache-2.0
// Exercises locks, hole punching, a queue, a fork and each GPU for `doctor`.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <thread>

#include "inspect/doctor.hpp"
#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/core/membership.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/cuda.hpp"
#include "tensorlease/domain.hpp"

namespace tensorlease::cli {

namespace {

using namespace detail;
using Level = CheckResult::Level;

constexpr std::chrono::seconds test_timeout{10};

// Runs `test`, which returns what it found or throws what went wrong.
template <typename Test>
CheckResult run_test(std::string_view check, const char* remedy, Test test) {
  try {
    return {check, Level::ok, test(), {}};
  } catch (const std::exception& error) {
    return {check, Level::failure, error.what(), remedy};
  }
}

Domain open_test_domain() { return Domain::open("doctor-" + hex(random_bytes(8))); }

// Creates a small file on the backing that a domain would get.
Fd create_test_file(const DomainOptions& options) {
  DomainPlan plan = plan_domain(options, read_machine_limits());
  plan.capacity = chunk_size;
  return Region::create_file(plan);
}

std::string test_locks(const Region& region) {
  const ForkGate gate;
  LivenessLock own(region);
  own.bind_to_process();
  HoldWord other;
  {
    LivenessLock lock(region);
    lock.bind_to_process();
    other = lock.word();
    region.own_lock.store(static_cast<std::int32_t>(own.word().id()));
    if (reap_if_dead(region, other)) throw Error("a lock that is held was not seen");
  }
  if (!reap_if_dead(region, other)) throw Error("a lock was still seen after its mapping had gone");
  return "a lock is seen for exactly as long as a mapping keeps it";
}

CheckResult test_hole_punching(const Region& region) {
  CheckResult result = run_test("hole punching", "set TENSORLEASE_BACKING=memfd", [&region] {
    region.commit(region.heap, chunk_size);
    std::memset(region.heap, 1, chunk_size);
    if (!region.punch(region.heap, chunk_size)) {
      return "not supported, so freed memory is reused but stays committed until its domain ends";
    }
    if (std::to_integer<int>(*region.heap) != 0) throw Error("pages outlasted their punching");
    return "freed memory goes back to the machine";
  });
  if (!region.can_punch()) {
    result.level = Level::warning;
    result.remedy = "set TENSORLEASE_CAPACITY to the most that a domain may keep";
  }
  return result;
}

std::string test_queue(const Domain& domain) {
  const Queue queue = domain.queue("trial");
  const bool sent = queue.try_send({{"zeros", domain.zeros({1024}, uint8)}});
  if (!sent || !queue.try_receive()) throw Error("a message did not pass through a new queue");
  return "made a domain and passed a tensor through a queue";
}

// A forked process that sends on a queue and then waits. The destructor kills the process.
class TestChild : boost::noncopyable {
 public:
  TestChild(const Queue& queue, const Tensor& inherited) : pid_(fork()) {
    if (pid_ < 0) throw_system_error("cannot fork", errno);
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // After an error, the parent finds that no message has come.
    ignore_errors([&] {
      if (queue.try_send({{"inherited", inherited}})) std::this_thread::sleep_for(test_timeout);
    });
    _exit(1);
  }
  ~TestChild() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  [[nodiscard]] bool has_ended() const noexcept {
    siginfo_t ended{};
    return waitid(P_PID, pid_, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 || ended.si_pid != 0;
  }

 private:
  pid_t pid_;
};

std::string test_fork(const Domain& domain) {
  const Queue queue = domain.queue("fork");
  {
    const TestChild child(queue, domain.zeros({1024}, uint8));
    for (Deadline deadline(test_timeout); !queue.receive(std::chrono::milliseconds(10));) {
      if (child.has_ended() || deadline.passed()) throw Error("a forked child was not a member");
    }
    domain.trim();
    const Stats stats = domain.stats();
    if (stats.members.size() != 2 || stats.held.storages != 1) {
      throw Error("a forked child did not keep the tensor that it inherited");
    }
  }
  with_context([] { return "a killed child was not seen to be dead"; },
               [&domain] { domain.check_no_leaks(std::chrono::seconds(2)); });
  return "a child was a member, and its tensor came free when it was killed";
}

CheckResult test_gpu(int device, const cuda::DeviceInfo& info, int driver_version) {
  CheckResult result{
      "GPU",
      Level::ok,
      cat(device, " is ", info.name, " (", info.uuid, ") with ", format_bytes(info.total_bytes),
          " on CUDA ", driver_version / 1000, ".", driver_version % 1000 / 10, "; "),
      {}};
  try {
    const Domain domain = open_test_domain();
    constexpr std::int64_t sent = 0x600d;
    const Tensor tensor = redeem(domain.ticket(cuda::copy(domain, &sent, sizeof sent, device)));
    if (*cuda::to_host(domain, tensor).view(int64).data<std::int64_t>() != sent) {
      throw Error("a tensor changed on its way there and back");
    }
    result.found += "exported a tensor and read it back";
    if (!info.pool_outlives_producer) {
      result.level = Level::warning;
      result.found += ", but it cannot share memory by descriptor";
      result.remedy = "keep producers alive while their GPU tensors are in use";
    }
    static_cast<void>(cuda::pin(domain.zeros({1}, uint8), device));
  } catch (const std::exception& error) {
    result.level = Level::failure;
    result.found += cat(result.found.ends_with(' ') ? "" : "; ", error.what());
    result.remedy = "check that nvidia-smi works, and that the device has free memory";
  }
  return result;
}

}  // namespace

std::vector<CheckResult> test_host(const DomainOptions& options) {
  constexpr const char* remedy =
      "fix the problems above; in a sandbox, mount /proc and allow Unix sockets, threads and "
      "memfd_create";
  std::optional<Region> region;
  std::vector results{run_test(
      "locks",
      "fix the problems above; in a sandbox, mount /proc and allow open-file-description locks",
      [&] { return test_locks(region.emplace(create_test_file(options))); })};
  if (region) results.push_back(test_hole_punching(*region));
  region.reset();

  std::optional<Domain> domain;
  results.push_back(
      run_test("trial", remedy, [&] { return test_queue(domain.emplace(open_test_domain())); }));
  if (!domain) return results;
  results.push_back(run_test("fork",
                             "allow fork and raise ulimit -u and -n, or start workers with spawn",
                             [&domain] { return test_fork(*domain); }));
  return results;
}

std::vector<CheckResult> test_gpus() {
  std::vector<CheckResult> results;
  cuda::DriverInfo driver;
  try {
    driver = cuda::driver_info();
  } catch (const Error& error) {
    const bool present = cuda::device_count() != 0;
    results.push_back(
        {"GPU", present ? Level::failure : Level::ok,
         cat(present ? "" : "none, so host tensors only (", error.what(), present ? "" : ")"),
         present ? "check that nvidia-smi works" : ""});
  }
  for (int device = 0; device < std::ssize(driver.devices); ++device) {
    results.push_back(test_gpu(device, driver.devices[device], driver.version));
  }
  return results;
}

}  // namespace tensorlease::cli
