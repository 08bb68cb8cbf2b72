// SPDX-License-Identifier: Apache-2.0
// These experiments find whether a forked child keeps its killed parent's address space alive. A
// member's liveness lock is held by a mapping, so it lasts exactly as long.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <optional>

#include "gpu_probe/experiments.hpp"
#include "support/checks.hpp"
#include "support/gpu/sharing.hpp"

namespace tensorlease::test::probe {
namespace {

using namespace gpu;
using namespace std::chrono_literals;

constexpr flock first_byte_lock{
    .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = 1, .l_pid = 0};

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    checked(::pipe(ends.data()), "pipe");
    reading = Descriptor(ends[0]);
    writing = Descriptor(ends[1]);
  }

  // Returns once every process has closed the writing end.
  void await_end() {
    writing = Descriptor();
    char byte = 0;
    checked(static_cast<int>(::read(reading.get(), &byte, 1)), "read");
  }

  Descriptor reading;
  Descriptor writing;
};

void lock_by_mapping(const std::string& path) {
  const Descriptor file(checked(::open(path.c_str(), O_RDWR), "open"));
  flock lock = first_byte_lock;
  checked(::fcntl(file.get(), F_OFD_SETLK, &lock), "F_OFD_SETLK");
  void* const page = ::mmap(nullptr, 1, PROT_NONE, MAP_SHARED, file.get(), 0);
  checked(page == MAP_FAILED ? -1 : ::madvise(page, 1, MADV_DONTFORK), "mmap");
}

bool is_locked(const Descriptor& file) {
  flock lock = first_byte_lock;
  checked(::fcntl(file.get(), F_OFD_GETLK, &lock), "F_OFD_GETLK");
  return lock.l_type != F_UNLCK;
}

void put_null_over_uvm() {
  const Descriptor null(::open("/dev/null", O_RDWR));
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    if (read_symlink(entry.path(), ignored).filename().string().starts_with("nvidia-uvm")) {
      ::dup2(null.get(), std::stoi(entry.path().filename()));
    }
  }
}

}  // namespace

void a_lock_whose_holder_had_forked(bool child_drops_uvm) {
  const ScratchFolder folder;
  const std::string path = folder.path() + "/lock";
  const Descriptor file(checked(::open(path.c_str(), O_RDWR | O_CREAT, 0600), "open"));
  Pipe lifeline;
  auto holder = Child::fork([&](Parent& parent) {
    use_device();
    lock_by_mapping(path);
    Pipe ready;
    if (checked(::fork(), "fork") == 0) {
      if (child_drops_uvm) put_null_over_uvm();
      ready.writing = Descriptor();
      lifeline.await_end();
      ::_exit(0);
    }
    ready.await_end();
    const Memory memory(block);
    fill(memory.get(), block, 1, nullptr);
    parent.post_and_linger(holds_pattern(memory.get(), block, 1, nullptr) ? "works" : "FAILS");
  });
  std::string cuda = holder.await();
  if (!is_locked(file)) throw Unavailable("a mapping does not hold a lock here");

  const std::string child = child_drops_uvm ? "a child without nvidia-uvm" : "an ordinary child";
  observe("beside " + child + ", the parent's CUDA", [&] { return cuda; });
  const auto watch_lock = [&](Clock::time_point start) {
    return eventually(2s, [&] { return !is_locked(file); })
               ? "ends, after " + microseconds(Clock::now() - start)
               : "lasts";
  };
  observe("  the killed parent's lock", [&] {
    const auto start = Clock::now();
    holder.kill_unreaped();
    return watch_lock(start);
  });
  if (!is_locked(file)) return;
  lifeline.writing = Descriptor();
  observe("  once the child has ended, it", [&] { return watch_lock(Clock::now()); });
}

}  // namespace tensorlease::test::probe
