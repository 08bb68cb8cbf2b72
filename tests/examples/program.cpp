// SPDX-License-Identifier: Apache-2.0
// This file starts programs for the tests, and captures their output.
#include "examples/program.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <system_error>

#include "support/checks.hpp"

namespace tensorlease::test {
namespace {

Descriptor capture_file() {
  Descriptor file(checked(memfd_create("captured", MFD_CLOEXEC), "memfd_create"));
  // Several processes may write to the file at once.
  checked(fcntl(file.get(), F_SETFL, O_APPEND), "fcntl");
  return file;
}

std::string contents(const Descriptor& file) {
  std::ostringstream text;
  text << std::ifstream("/proc/self/fd/" + std::to_string(file.get())).rdbuf();
  return text.str();
}

}  // namespace

Program::Program(std::vector<std::string> command)
    : output_(capture_file()), errors_(capture_file()) {
  std::vector<char*> argv(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) argv[i] = command[i].data();

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output_.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors_.get(), STDERR_FILENO);
  // As at a terminal, no signal is ignored, even if the tests were started in the background.
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);

  const int error = posix_spawnp(&pid_, argv[0], &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), command[0]);
}

// Only the destructor reaps the process, so its id cannot be reused before then.
Program::~Program() {
  kill(-pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

int Program::wait() const {
  siginfo_t end{};
  const bool ended = eventually([&] {
    checked(waitid(P_PID, pid_, &end, WEXITED | WNOHANG | WNOWAIT), "waitid");
    return end.si_pid != 0;
  });
  if (!ended) throw std::runtime_error("the program still runs. Its errors: " + errors());
  return end.si_status + (end.si_code == CLD_EXITED ? 0 : 128);
}

std::string Program::output() const { return contents(output_); }
std::string Program::errors() const { return contents(errors_); }

std::vector<pid_t> Program::processes(const std::string& prefix) const {
  std::vector<pid_t> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    std::string line;
    std::getline(std::ifstream(entry.path() / "stat"), line);
    pid_t pid = 0;
    pid_t parent = 0;
    pid_t group = 0;
    std::string name;
    char state = 0;
    std::istringstream(line) >> pid >> name >> state >> parent >> group;
    if (group == pid_ && state != 'Z' && name.starts_with("(" + prefix)) found.push_back(pid);
  }
  return found;
}

}  // namespace tensorlease::test
