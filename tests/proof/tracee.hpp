// SPDX-License-Identifier: Apache-2.0
// Drives a child process by ptrace, on x86-64.
//
// Stepping is too slow to repeat for every point. So a stretch of code is stepped once, with the
// domain's mappings protected so that the processor reports every access to them. Later runs reach
// any of those accesses at full speed, with a hardware breakpoint and a count of its hits.
#pragma once

#include <sys/types.h>
#include <sys/user.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

namespace tensorlease::test {

/// A step is an instruction that other processes could notice, or that could notice them.
struct Step {
  enum class Kind : std::uint8_t { read, write, system_call };

  Kind kind;
  std::uint64_t address;
  std::uint32_t earlier_hits;  ///< This counts the instruction's hits since the last pause.
  std::uint64_t detail;        ///< This is the offset in the file, or the system call's number.
  bool in_first_mapping;
};

struct Recording {
  std::vector<Step> steps;
  std::uint64_t instructions = 0;
};

/// A traced child. Each method throws `Violation` if the child does anything but what the method
/// waits for.
class Tracee {
 public:
  /// Forks a child that runs `body` up to its first pause. `mapping` is the domain's whole file.
  Tracee(std::span<std::byte> mapping, const std::function<void()>& body);
  ~Tracee() { kill(); }
  Tracee(const Tracee&) = delete;
  Tracee& operator=(const Tracee&) = delete;

  /// The child calls this to wait until the tracer resumes it.
  static void pause();

  /// Goes to the next pause one instruction at a time.
  Recording record();
  /// Goes to just before a step, and checks that it is the one that was recorded.
  void run_to(const Step& step);
  void run_to_pause();
  void run_to_exit();
  void kill() noexcept;

 private:
  int resume(int request);
  [[nodiscard]] user_regs_struct registers() const;
  void protect(int protection);
  [[nodiscard]] std::uint64_t fault_offset() const;
  void set_debug_register(int index, std::uint64_t value) const;
  Step::Kind step_through_access(std::uint64_t address);
  int step_through_system_call(const user_regs_struct& call);

  pid_t pid_ = 0;
  std::uint64_t file_size_;
  std::vector<std::uint64_t> mappings_;
};

}  // namespace tensorlease::test
