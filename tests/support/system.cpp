// SPDX-License-Identifier: Apache-2.0
// This file implements the queries and the scratch resources of system.hpp.
#include "support/system.hpp"

#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <iterator>
#include <system_error>

namespace tensorlease::test {

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) ::close(fd_);
}

ScratchFolder::ScratchFolder() { checked(::mkdtemp(path_.data()) == nullptr ? -1 : 0, "mkdtemp"); }

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string unique_name() {
  // The name is random, because pids repeat across pid namespaces. `std::random_device` would
  // need a free descriptor on Arm.
  std::array<std::uint32_t, 2> random{};
  checked(::getentropy(random.data(), sizeof(random)), "getentropy");
  return "test-" + std::to_string(random[0]) + "-" + std::to_string(random[1]);
}

void set_environment(const std::string& name, const std::string& value) {
  checked(::setenv(name.c_str(), value.c_str(), 1), "setenv");
}

void set_limit(int resource, std::uint64_t value) {
  rlimit limit{};
  checked(::getrlimit(resource, &limit), "getrlimit");
  limit.rlim_cur = value;
  checked(::setrlimit(resource, &limit), "setrlimit");
}

void in_two_threads(const std::function<void()>& work) {
  auto other = std::async(std::launch::async, work);
  work();
  other.get();
}

std::size_t descriptor_count() { return entry_count("/proc/self/fd"); }

std::size_t mapping_count() {
  std::ifstream maps("/proc/self/maps");
  return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
}

std::size_t thread_count() { return entry_count("/proc/self/task"); }

std::size_t awake_thread_count() {
  std::error_code ignored;
  const auto is_awake = [](const std::filesystem::directory_entry& thread) {
    std::string status;
    std::getline(std::ifstream(thread.path() / "stat"), status);
    return status.find(") S ") == std::string::npos;
  };
  return std::count_if(std::filesystem::directory_iterator("/proc/self/task", ignored), {},
                       is_awake);
}

char state_of(pid_t pid) {
  std::string skipped;
  char state = '-';
  std::ifstream("/proc/" + std::to_string(pid) + "/stat") >> skipped >> skipped >> state;
  return state;
}

std::size_t address_space_bytes() {
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * ::getpagesize();
}

std::size_t entry_count(const std::string& folder) {
  std::error_code ignored;
  return std::distance(std::filesystem::directory_iterator(folder, ignored), {});
}

std::size_t dev_shm_used() {
  struct statvfs usage {};
  checked(::statvfs("/dev/shm", &usage), "statvfs /dev/shm");
  return (usage.f_blocks - usage.f_bfree) * usage.f_frsize;
}

}  // namespace tensorlease::test
