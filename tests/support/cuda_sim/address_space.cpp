// SPDX-License-Identifier: Apache-2.0
// Simulates the driver's hold on a process's address space. The real driver keeps the address
// space, and so every mapping in it, until the last descriptor of /dev/nvidia-uvm is closed. A
// forked child has a copy of that descriptor.
//
// Here the descriptor is the writing end of a FIFO with the same name. A helper process shares the
// address space, and ends when the FIFO has no writer. The helper starts at the first fork, so
// that the memory of a process that never forks ends before its parent can wait for it.
#include <fcntl.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "support/cuda_sim/driver.hpp"

// This is glibc's `clone` under the name that the sanitizers do not take for a fork.
// NOLINTNEXTLINE(readability-identifier-naming,bugprone-reserved-identifier)
extern "C" int __clone(int (*body)(void*), void* stack, int flags, void* argument, ...);

namespace cuda_sim {
namespace {

// The helper must close its copies of the descriptors, or it would wait for itself. A kernel
// without close_range, such as gVisor's, needs a list of them.
bool has_close_range = true;
const long* open_descriptors = nullptr;
std::size_t open_count = 0;

void prepare_to_close_descriptors() {
  has_close_range = ::syscall(SYS_close_range, long{INT32_MAX}, long{INT32_MAX}, 0L) == 0;
  if (has_close_range) return;
  auto& list = lasting<std::vector<long>>();
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    list.push_back(std::stol(entry.path().filename()));
  }
  std::erase_if(list,
                [](long fd) { return fd == 0 || ::fcntl(static_cast<int>(fd), F_GETFD) < 0; });
  open_descriptors = list.data();
  open_count = list.size();
}

// The helper has the thread-local variables of the thread that started it, so it makes only raw
// system calls, which do not fail.
__attribute__((no_sanitize("address", "thread", "undefined"))) int wait_for_writers(void* reader) {
  ::syscall(SYS_dup3, reinterpret_cast<long>(reader), 0L, 0L);
  if (has_close_range) ::syscall(SYS_close_range, 1L, long{INT32_MAX}, 0L);
  for (std::size_t i = 0; i < open_count; ++i) ::syscall(SYS_close, open_descriptors[i]);
  char byte = 0;
  return static_cast<int>(::syscall(SYS_read, 0L, &byte, 1L));
}

}  // namespace

void hold_address_space() {
  static bool is_held = false;
  if (is_held || !driver.initialised || driver.forked || driver.switches.uvm_holds_memory == 0)
    return;
  is_held = true;
  std::string folder = "/tmp/cuda-sim-XXXXXX";
  if (::mkdtemp(folder.data()) == nullptr) diagnose("there is no room for a FIFO in /tmp");
  const std::string path = folder + "/nvidia-uvm";
  ::mkfifo(path.c_str(), S_IRUSR | S_IWUSR);
  const int writer = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  const long reader = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  ::unlink(path.c_str());
  ::rmdir(folder.c_str());
  prepare_to_close_descriptors();

  alignas(64) static std::array<char, 64 << 10> stack;
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  // The helper sends no signal when it ends, so the program's waits for children do not see it.
  if (writer < 0 || reader <= 0 ||
      __clone(wait_for_writers, stack.data() + stack.size(), CLONE_VM,
              reinterpret_cast<void*>(reader)) < 0) {
    diagnose("the helper that holds the address space cannot start");
  }
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  ::close(static_cast<int>(reader));
}

}  // namespace cuda_sim
