// SPDX-License-Identifier: Apache-2.0
// This file starts the children of a test, and reports their failures to the parent.
#include "support/child.hpp"

#include <fcntl.h>
#include <gtest/gtest-spi.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <thread>

#include "support/checks.hpp"

namespace tensorlease::test {
namespace {

constexpr std::string_view child_flag = "--child-body";

std::vector<void (*)(Parent&)>& registry() {
  static std::vector<void (*)(Parent&)> bodies;
  return bodies;
}

// Writes each failure to a file as it happens, so that it survives a later SIGKILL.
class FailureWriter : public ::testing::ScopedFakeTestPartResultReporter {
 public:
  explicit FailureWriter(int file)
      : ScopedFakeTestPartResultReporter(INTERCEPT_ALL_THREADS, nullptr), file_(file) {}

  void ReportTestPartResult(const ::testing::TestPartResult& result) override {
    if (result.passed()) return;
    const char* source = result.file_name() == nullptr ? "unknown file" : result.file_name();
    if (::dprintf(file_, "%s:%d: %s\n", source, result.line_number(), result.message()) < 0) {
      std::abort();
    }
  }

 private:
  int file_;
};

void run_body(const Child::Body& body, Parent& parent, int failures) noexcept {
  const FailureWriter writer(failures);
  try {
    body(parent);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "uncaught exception: " << error.what();
  }
}

std::string contents(int file) {
  std::string text;
  std::array<char, 4096> block{};
  while (true) {
    const auto got = ::pread(file, block.data(), block.size(), static_cast<off_t>(text.size()));
    if (got <= 0) return text;
    text.append(block.data(), got);
  }
}

}  // namespace

void Parent::post_and_linger(std::string_view bytes) {
  post(bytes);
  std::this_thread::sleep_for(10 * wait_limit);
  throw std::runtime_error("the parent never killed this child");
}

struct Child::Ends {
  Ends() {
    checked(::fcntl(failures.get(), F_SETFL, O_APPEND), "fcntl");
    std::array<int, 2> pair{};
    checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair.data()), "socketpair");
    parent = Descriptor(pair[0]);
    child = Descriptor(pair[1]);
  }

  Descriptor failures{checked(::memfd_create("failures", MFD_CLOEXEC), "memfd_create")};
  Descriptor parent;
  Descriptor child;
};

Child::Child(pid_t pid, Ends& ends) noexcept
    : Peer(std::move(ends.parent)), pid_(pid), failures_(std::move(ends.failures)) {
  ends.child = Descriptor();
}

Child::Child(Child&& other) noexcept
    : Peer(std::move(static_cast<Peer&>(other))),
      pid_(other.pid_),
      failures_(std::move(other.failures_)),
      killed_(other.killed_),
      reaped_(std::exchange(other.reaped_, true)) {}

Child::~Child() { kill(); }

Child Child::fork(const Body& body) {
  Ends ends;
  static_cast<void>(std::fflush(nullptr));
  const pid_t pid = checked(::fork(), "fork");
  if (pid > 0) return {pid, ends};

  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ends.parent = Descriptor();
  Parent parent(Peer(std::move(ends.child)), {});
  run_body(body, parent, ends.failures.get());
  ::_exit(0);
}

std::size_t Child::add_to_registry(Function body) noexcept {
  registry().push_back(body);
  return registry().size() - 1;
}

Child Child::exec_registered(std::size_t body, const std::vector<std::string>& args,
                             const Isolation& isolation) {
  Ends ends;
  const int socket = ends.child.get();
  const int failures = ends.failures.get();
  Child child(launch({std::string(child_flag), std::to_string(body), std::to_string(socket),
                      std::to_string(failures), std::to_string(args.size())},
                     {socket, failures}, isolation),
              ends);
  for (const std::string& arg : args) child.post(arg);
  return child;
}

bool Child::run_if_requested(int argc, char** argv) {
  if (argc != 6 || argv[1] != child_flag) return false;
  const int socket = std::stoi(argv[3]);
  const int failures = std::stoi(argv[4]);
  for (const int fd : {socket, failures}) checked(::fcntl(fd, F_SETFD, FD_CLOEXEC), "fcntl");

  Peer peer{Descriptor(socket)};
  std::vector<std::string> args(std::stoul(argv[5]));
  for (std::string& arg : args) arg = peer.await();
  Parent parent(std::move(peer), std::move(args));
  run_body(registry().at(std::stoul(argv[2])), parent, failures);
  return true;
}

void Child::join(std::chrono::milliseconds deadline) {
  if (!reaped_ && !reaches(WEXITED, deadline)) {
    ADD_FAILURE() << "child " << pid_ << " still runs after " << deadline.count() << " ms";
  }
  kill();
}

void Child::kill() {
  if (reaped_) return;
  kill_unreaped();
  int status = 0;
  ::waitpid(pid_, &status, WNOHANG);
  reaped_ = true;

  std::string report = contents(failures_.get());
  if (WIFSIGNALED(status) && !(killed_ && WTERMSIG(status) == SIGKILL)) {
    report += "it died of signal " + std::to_string(WTERMSIG(status));
  } else if (WIFEXITED(status) && WEXITSTATUS(status) != 0) {
    report += "it exited with status " + std::to_string(WEXITSTATUS(status));
  }
  if (!report.empty()) ADD_FAILURE() << "child " << pid_ << " failed:\n" << report;
}

void Child::kill_unreaped() {
  if (reaped_ || reaches(WEXITED, {})) return;
  killed_ = true;
  send_signal(SIGKILL);
  EXPECT_TRUE(reaches(WEXITED, wait_limit)) << "child " << pid_ << " does not die";
}

void Child::stop() const {
  send_signal(SIGSTOP);
  EXPECT_TRUE(reaches(WSTOPPED, wait_limit)) << "child " << pid_ << " does not stop";
}

void Child::resume() const { send_signal(SIGCONT); }

void Child::send_signal(int signal) const {
  // Once the child has been waited for, its pid may be another process's.
  EXPECT_TRUE(!reaped_ && ::kill(pid_, signal) == 0) << "child " << pid_ << " has ended";
}

bool Child::reaches(int state, std::chrono::milliseconds deadline) const {
  return eventually(deadline, [&] {
    siginfo_t info{};
    return ::waitid(P_PID, pid_, &info, state | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
  });
}

}  // namespace tensorlease::test
