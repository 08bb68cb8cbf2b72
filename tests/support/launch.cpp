// SPDX-License-Identifier: Apache-2.0
// This file starts a process in new namespaces, and sets up its mounts.
#include "support/launch.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <functional>
#include <string_view>
#include <system_error>

#include "support/system.hpp"

namespace tensorlease::test {
namespace {

bool write_file(const char* path, std::string_view text) {
  const Descriptor file(::open(path, O_WRONLY | O_CLOEXEC));
  return ::write(file.get(), text.data(), text.size()) >= 0;
}

std::string identity_map(unsigned id) {
  return std::to_string(id) + " " + std::to_string(id) + " 1";
}

// The constructor prepares everything, since the child of a process with threads must not allocate.
class Namespaces {
 public:
  explicit Namespaces(const Isolation& isolation)
      : isolation_(isolation), size_("size=" + std::to_string(isolation.dev_shm.value_or(0))) {
    if (isolation.pids) flags_ |= CLONE_NEWPID;
    if (isolation.pids || isolation.dev_shm) {
      flags_ |= CLONE_NEWNS | (::geteuid() == 0 ? 0 : CLONE_NEWUSER);
    }
  }

  // Runs `body` in a new process, whose exit status is its result, or the errno of a failed set-up.
  [[nodiscard]] pid_t start(const std::function<int()>& body) const {
    std::function<int()> entry = [&] { return furnish() ? body() : errno; };
    std::vector<std::byte> stack(256 * kib);
    return ::clone([](void* call) { return (*static_cast<std::function<int()>*>(call))(); },
                   stack.data() + stack.size(), flags_ | SIGCHLD, &entry);
  }

 private:
  [[nodiscard]] bool furnish() const {
    if (flags_ == 0) return true;
    if ((flags_ & CLONE_NEWUSER) != 0 &&
        !(write_file("/proc/self/setgroups", "deny") && write_file("/proc/self/uid_map", uids_) &&
          write_file("/proc/self/gid_map", gids_))) {
      return false;
    }
    // Without this, the mounts below would show outside too.
    if (::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0) return false;
    if (isolation_.pids &&
        ::mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, nullptr) != 0) {
      return false;
    }
    if (!isolation_.dev_shm) return true;
    const char* covered = *isolation_.dev_shm == 0 ? "/dev" : "/dev/shm";
    return ::mount("tmpfs", covered, "tmpfs", 0, size_.c_str()) == 0;
  }

  Isolation isolation_;
  std::string size_;
  std::string uids_ = identity_map(::geteuid());
  std::string gids_ = identity_map(::getegid());
  int flags_ = 0;
};

}  // namespace

std::string refusal(const Isolation& isolation) {
  const pid_t probe = Namespaces(isolation).start([] { return 0; });
  int error = errno;
  if (probe > 0) {
    int status = 0;
    checked(::waitpid(probe, &status, 0), "waitpid");
    error = WEXITSTATUS(status);
  }
  if (error == 0) return {};
  return "the kernel refuses private namespaces: " + std::generic_category().message(error);
}

pid_t launch(std::vector<std::string> arguments, const std::vector<int>& kept,
             const Isolation& isolation) {
  std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::vector<char*> argv{program.data()};
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  const pid_t pid = Namespaces(isolation).start([&] {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (const int fd : kept) ::fcntl(fd, F_SETFD, 0);
    ::execv(program.c_str(), argv.data());
    return errno;
  });
  return checked(pid, "clone");
}

}  // namespace tensorlease::test
