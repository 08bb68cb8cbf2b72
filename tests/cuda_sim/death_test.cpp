// SPDX-License-Identifier: Apache-2.0
// Tests what the simulation leaves of a process that was killed.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "cuda_sim/driver_test.hpp"

namespace tensorlease::test {
namespace {

using namespace std::chrono_literals;
using namespace gpu;

GPU_TEST(SimulatedDeath, LeavesWhatTheSwitchesSay) {
  Exporter child;
  const std::string handle = child.ask("handle");
  const CUdeviceptr legacy = open_memory(handle);
  const int chunk = child.chunk();
  CUevent event = open_event(child.ask("event"));
  child.tell({"close gate", "write", "record"});
  child.kill();

  const CUdeviceptr vmm = map_chunk(chunk);
  grant(vmm, CU_MEM_ACCESS_FLAGS_PROT_READ);
  for (const auto& [name, address] :
       {std::pair{"legacy_survives", legacy}, {"vmm_survives", vmm}}) {
    EXPECT_TRUE(holds_pattern(address, block, 1, nullptr));
    sim::set(name, 0);
    EXPECT_EQ(first_byte(address), sim::poison);
  }
  EXPECT_EQ(try_open(handle), CUDA_ERROR_INVALID_HANDLE);
  sim::set("dead_open_error", CUDA_ERROR_MAP_FAILED);
  EXPECT_EQ(try_open(handle), CUDA_ERROR_MAP_FAILED);
  for (const auto& [mode, result] :
       {std::pair{0, CUDA_ERROR_NOT_READY}, {1, CUDA_SUCCESS}, {2, CUDA_ERROR_ILLEGAL_ADDRESS}}) {
    sim::set("dead_event", mode);
    EXPECT_EQ(cuEventQuery(event), result);
  }
}

GPU_TEST(SimulatedDeath, LetsQueuedWritesLandLate) {
  Exporter child;
  const CUdeviceptr address = open_memory(child.ask("handle"));
  child.tell({"set late_writes_ms", "close gate", "write"});
  child.kill();
  EXPECT_EQ(first_byte(address), pattern(1, 0));
  EXPECT_TRUE(lasts(50ms, [&] {
    sim::set("late_writes_ms", 51);
    EXPECT_TRUE(eventually([&] { return first_byte(address) == sim::late_byte; }));
  }));
}

// Locks a file so that only this process's address space keeps the lock.
void lock_by_mapping(const std::string& inherited_fd) {
  const std::string path = "/proc/self/fd/" + inherited_fd;
  const Descriptor file(checked(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "open"));
  checked(::flock(file.get(), LOCK_EX), "flock");
  void* const page = ::mmap(nullptr, 1, PROT_NONE, MAP_SHARED, file.get(), 0);
  checked(::madvise(page, 1, MADV_DONTFORK), "madvise");
}

// Forks a child that outlives this process. It closes the driver's descriptor when it reads a byte
// from `orders`, and ends when that pipe is closed.
void leave_a_child(int orders) {
  if (checked(::fork(), "fork") != 0) return;
  for (char byte = 0; ::read(orders, &byte, 1) == 1;) {
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code ignored;
      if (read_symlink(entry, ignored).filename().string().starts_with("nvidia-uvm"))
        ::close(std::stoi(entry.path().filename()));
    }
  }
  ::_exit(0);
}

TEST(SimulatedDeath, KeepsTheAddressSpaceWhileAForkedChildHasTheDriversDescriptor) {
  for (const std::string holds : {"1", "0"}) {
    SCOPED_TRACE("uvm_holds_memory=" + holds);
    const Descriptor file(checked(::memfd_create("lock", 0), "memfd_create"));
    std::array<int, 2> ends{};
    checked(::pipe2(ends.data(), O_CLOEXEC), "pipe2");
    const Descriptor reader(ends[0]);
    const Descriptor writer(ends[1]);
    checked(::fcntl(reader.get(), F_SETFD, 0), "fcntl");
    auto victim = Child::exec(
        [](Parent& parent) {
          sim::set("uvm_holds_memory", std::stoi(parent.arg(0)));
          use_device();
          lock_by_mapping(parent.arg(1));
          leave_a_child(std::stoi(parent.arg(2)));
          parent.post_and_linger();
        },
        {holds, std::to_string(file.get()), std::to_string(reader.get())});
    const auto is_unlocked = [&] { return ::flock(file.get(), LOCK_EX | LOCK_NB) == 0; };
    victim.await();
    EXPECT_FALSE(is_unlocked());
    victim.kill();
    if (holds == "1") {
      EXPECT_FALSE(eventually(50ms, is_unlocked));
      ASSERT_EQ(::write(writer.get(), "x", 1), 1);
    }
    EXPECT_TRUE(eventually(is_unlocked));
  }
}

}  // namespace
}  // namespace tensorlease::test
