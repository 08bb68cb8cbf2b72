// SPDX-License-Identifier: Apache-2.0
// Tests that a live member is never taken for dead, and that a process with no holds never reads
// the heap.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using Liveness = InSmallDomain;

struct ClosedDescriptors : InSmallDomain {
  void SetUp() override {
    if (sanitized && !address_sanitized) {
      GTEST_SKIP() << "to ThreadSanitizer, closing another thread's descriptor is a race";
    }
  }
};

constexpr auto two_sweeps = 600ms;

// Returns the descriptors that are open now, which a test leaves alone when it closes the library's
// descriptors.
std::vector<int> open_descriptors() {
  std::vector<int> open;
  for (int fd = 0; fd < 256; ++fd) {
    if (fcntl(fd, F_GETFD) != -1) open.push_back(fd);
  }
  return open;
}

// Acts like a daemon: closes the newer descriptors, and reuses their numbers for files of its own.
std::vector<int> replace_descriptors(const std::vector<int>& kept) {
  std::vector<int> replaced = open_descriptors();
  std::erase_if(replaced, [&](int fd) { return std::ranges::count(kept, fd) != 0; });
  for (const int fd : replaced) {
    const Descriptor own(checked(memfd_create("own", 0), "memfd_create"));
    EXPECT_EQ(write(own.get(), "mine", 4), 4);
    checked(dup2(own.get(), fd), "dup2");
  }
  EXPECT_FALSE(replaced.empty());
  return replaced;
}

bool are_untouched(const std::vector<int>& files) {
  return std::ranges::all_of(files, [](int fd) {
    std::array<char, 8> bytes{};
    return pread(fd, bytes.data(), bytes.size(), 0) == 4 && bytes.data() == std::string("mine");
  });
}

// Runs `body` in the child that `start` makes, and returns its wait status and standard error.
std::pair<int, std::string> run_in_child(const std::function<pid_t()>& start,
                                         const std::function<void()>& body) {
  const Descriptor errors(checked(memfd_create("errors", 0), "memfd_create"));
  const Descriptor standard(checked(dup(STDERR_FILENO), "dup"));
  checked(dup2(errors.get(), STDERR_FILENO), "dup2");
  const pid_t pid = start();
  if (pid == 0) {
    signal(SIGSEGV, SIG_DFL);  // A sanitizer's handler would report the fault and exit.
    alarm(30);
    body();
    _exit(0);
  }
  checked(dup2(standard.get(), STDERR_FILENO), "dup2");
  int status = 0;
  checked(waitpid(pid, &status, 0), "waitpid");
  std::string text(1024, '\0');
  text.resize(pread(errors.get(), text.data(), text.size(), 0));
  return {status, text};
}

bool is_segmentation_fault(int status) {
  return WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV;
}

std::function<void()> reading(const Tensor& tensor) {
  return [bytes = static_cast<volatile std::uint8_t*>(tensor.data())] { _exit(*bytes); };
}

TEST_F(ClosedDescriptors, AProcessThatReplacesItsDescriptorsReapsNobodyAndKeepsItsFiles) {
  const Tensor tensor = filled(domain, mib, 7);
  const auto daemonise = [](Parent& parent) {
    const std::vector<int> before = open_descriptors();
    std::vector<int> files;
    {
      const Domain joined = Domain::join(parent.arg(0));
      const Tensor own = filled(joined, 64, 1);
      files = replace_descriptors(before);
      std::this_thread::sleep_for(two_sweeps);
      EXPECT_ERROR(joined.allocate(most), DomainError, "has closed the domain's descriptors");
      EXPECT_ERROR(joined.stats(), DomainError, "has closed the domain's descriptors");
      const auto [status, errors] =
          run_in_child(fork, [&] { _exit(are_untouched(files) ? 0 : 1); });
      EXPECT_EQ(status, 0);
      EXPECT_TRUE(mentions(errors, {"could not be made a member", "has closed"}));
      parent.ask();
      EXPECT_TRUE(is_filled(own, 1));
    }
    EXPECT_TRUE(are_untouched(files));
  };
  auto child = Child::exec(daemonise, {domain.name()});
  child.await();
  EXPECT_EQ(domain.stats().members.size(), 2U);
  scribble(domain);
  EXPECT_TRUE(is_filled(tensor, 7));
  child.post();
  child.join();
}

TEST_F(ClosedDescriptors, OpeningAgainBringsClosedDescriptorsBack) {
  const auto reopen = [](Parent& parent) {
    const std::vector<int> before = open_descriptors();
    const Domain joined = Domain::join(parent.arg(0));
    for (const int fd : open_descriptors()) {
      if (std::ranges::count(before, fd) == 0) close(fd);
    }
    EXPECT_TRUE(Domain::join(parent.arg(0)) == joined);
    const Tensor tensor = filled(joined, most, 7);
    std::this_thread::sleep_for(two_sweeps);
    EXPECT_EQ(joined.stats().members.size(), 2U);
    EXPECT_EQ(WEXITSTATUS(run_in_child(fork, reading(tensor)).first), 7);
  };
  Child::exec(reopen, {domain.name()}).join();
}

TEST_F(ClosedDescriptors, ALoneMemberThatClosesItsDescriptorsFreesTheName) {
  Child::exec([](Parent&) {
    const std::vector<int> before = open_descriptors();
    const Domain first = Domain::open(unique_name(), {.capacity = small_capacity});
    const Tensor tensor = filled(first, mib, 7);
    const std::vector<int> files = replace_descriptors(before);
    const Domain second = Domain::open(first.name(), {.capacity = small_capacity});
    EXPECT_FALSE(second == first);
    scribble(second);
    EXPECT_TRUE(is_filled(tensor, 7));
    EXPECT_TRUE(are_untouched(files));
  }).join();
}

TEST_F(Liveness, AChildForkedWithNoFreeDescriptorCannotReadTheHeapAndSaysWhy) {
  if (sanitized) GTEST_SKIP() << "the sanitizers need descriptors of their own";
  const Tensor tensor = filled(domain, 64, 7);
  Child::fork([&](Parent&) {
    const auto fork_without_descriptors = [] {
      rlimit limit{};
      getrlimit(RLIMIT_NOFILE, &limit);
      set_limit(RLIMIT_NOFILE, 3);
      const pid_t pid = fork();
      setrlimit(RLIMIT_NOFILE, &limit);
      return pid;
    };
    const auto [status, errors] = run_in_child(fork_without_descriptors, reading(tensor));
    EXPECT_TRUE(is_segmentation_fault(status)) << status;
    EXPECT_TRUE(mentions(errors, {"could not be made a member", "ulimit -n"}));
    EXPECT_EQ(WEXITSTATUS(run_in_child(fork, reading(tensor)).first), 7);
  }).join();
}

TEST_F(Liveness, AChildThatSkipsTheForkHandlersHasNoMapping) {
  const Tensor tensor = filled(domain, 64, 7);
  const auto clone = [] { return static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)); };
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(is_segmentation_fault(run_in_child(clone, reading(tensor)).first));
    EXPECT_EQ(WEXITSTATUS(run_in_child(fork, reading(tensor)).first), 7);
  }
}

TEST_F(Liveness, AMemberThatLosesItsLockStopsAndSaysWhy) {
  if (sanitized && !address_sanitized) GTEST_SKIP() << "it needs a thread in a forked child";
  const auto [status, errors] = run_in_child(fork, [] {
    const Domain alone = Domain::open(unique_name(), {.capacity = small_capacity});
    // Each lock lasts as long as a shared mapping that nothing may access.
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      if (line.find(" ---s ") == std::string::npos) continue;
      munmap(reinterpret_cast<void*>(std::stoull(line, nullptr, 16)), 1);
    }
    pause();
  });
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT) << status;
  EXPECT_TRUE(mentions(errors, {"has lost the lock"}));
}

TEST_F(Liveness, DevShmIsNotUsedUnlessItIsATmpfs) {
  const Isolation own_mounts{.dev_shm = 2 * gib};
  SKIP_IF_REFUSED(own_mounts);
  const auto body = [](Parent& parent) {
    for (const char* folder : {"lower", "upper", "work"}) {
      std::filesystem::create_directory(std::string("/dev/shm/") + folder);
    }
    if (mount("overlay", "/dev/shm", "overlay", 0,
              "lowerdir=/dev/shm/lower,upperdir=/dev/shm/upper,workdir=/dev/shm/work") != 0) {
      return parent.post("refused");
    }
    EXPECT_ERROR(Domain::open(unique_name(), {.backing = Backing::shm}), DomainError, "/dev/shm");
    const Domain fresh = Domain::open(unique_name(), {.capacity = small_capacity});
    EXPECT_EQ(fresh.stats().backing, Backing::memfd);
    EXPECT_EQ(fresh.stats().members.size(), 1U);
    parent.post();
  };
  auto child = Child::exec(body, {}, own_mounts);
  const bool refused = child.await() == "refused";
  child.join();
  if (refused) GTEST_SKIP() << "the kernel refuses to mount an overlay";
}

}  // namespace
}  // namespace tensorlease::test
