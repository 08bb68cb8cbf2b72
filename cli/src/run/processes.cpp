// SPDX-License-Identifier: Apache-2.0
// Reads /proc, and checks each link from a parent to a child against the reuse of pids.
#include "run/processes.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <iterator>
#include <map>
#include <set>
#include <sstream>

#include "tensorlease/core/text.hpp"

namespace tensorlease::cli {

namespace {

using detail::Fd;

// The headers of glibc 2.28 lack this number, which is the same on every supported processor.
constexpr long pidfd_send_signal_call = 424;

std::string field_of(const std::string& status, const std::string& name) {
  const std::size_t line = status.find('\n' + name + ":\t");
  if (line == std::string::npos) return {};
  const std::size_t start = line + name.size() + 3;
  return status.substr(start, status.find('\n', start) - start);
}

}  // namespace

// The parent of every process, as one pass over /proc has found it.
class Process::Table {
 public:
  Table() {
    for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
      const std::string name = entry.path().filename();
      if (name.find_first_not_of("0123456789") != std::string::npos) continue;
      if (const auto process = open(name)) children_[process->parent_].insert(process->pids_[0]);
    }
  }

  std::vector<Process> children_of(const Process& parent) {
    std::vector<Process> found;
    for (const pid_t pid : children_[parent.pids_[0]]) {
      std::optional<Process> child = open(std::to_string(pid));
      if (child && child->parent_ == parent.pids_[0]) found.push_back(*std::move(child));
    }
    // If the parent still exists, its pid was its own while the children were read.
    if (!found.empty() && parent.read("stat").empty()) found.clear();
    return found;
  }

 private:
  std::map<pid_t, std::set<pid_t>> children_;
};

std::optional<Process> Process::open(const std::string& folder) {
  Process process;
  const std::string path = "/proc/" + folder;
  process.folder_ =
      Fd::from([&path] { return ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); });
  if (!process.folder_ && (errno == EMFILE || errno == ENFILE)) {
    detail::throw_system_error("cannot open " + path, errno);
  }
  const std::string status = '\n' + process.read("status");
  const std::string nested = field_of(status, "NSpid");
  std::istringstream pids(nested.empty() ? field_of(status, "Pid") : nested);
  process.pids_.assign(std::istream_iterator<pid_t>(pids), {});
  if (process.pids_.empty()) return std::nullopt;
  process.parent_ = std::stoi(field_of(status, "PPid"));
  process.name_ = field_of(status, "Name");
  process.state_ = field_of(status, "State");
  return process;
}

Process Process::self() {
  std::optional<Process> process = open("self");
  if (!process) throw DomainError("cannot find this process in /proc");
  return *std::move(process);
}

std::vector<Process> Process::children() const { return Table().children_of(*this); }

std::vector<Process> Process::descendants() const {
  Table table;
  std::vector<Process> found = table.children_of(*this);
  for (std::size_t i = 0; i < found.size(); ++i) {
    for (Process& child : table.children_of(found[i])) found.push_back(std::move(child));
  }
  std::ranges::sort(found, {}, [](const Process& process) { return process.pids_[0]; });
  return found;
}

std::string Process::read(const char* file) const {
  const Fd opened = Fd::from([&] { return openat(folder_.get(), file, O_RDONLY | O_CLOEXEC); });
  const int fd = opened.get();
  std::string text;
  std::array<char, 4096> bytes{};
  for (ssize_t size = 0; (size = ::read(fd, bytes.data(), bytes.size())) > 0;) {
    text.append(bytes.data(), static_cast<std::size_t>(size));
  }
  return text;
}

bool Process::must_finish() const {
  const std::string entry = '\0' + detail::cat(let_finish_variable, "=1") + '\0';
  return ('\0' + read("environ")).find(entry) != std::string::npos;
}

bool Process::signal(int number) const {
  if (syscall(pidfd_send_signal_call, folder_.get(), number, nullptr, 0) == 0) return true;
  if (errno == ESRCH || errno == EPERM) return false;
  detail::throw_system_error("cannot signal a process through a pidfd (use Linux 5.1 or later)",
                             errno);
}

}  // namespace tensorlease::cli
