// SPDX-License-Identifier: Apache-2.0
// This file has the ptrace calls that step, break and resume a child.
#include "proof/tracee.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <unordered_map>

#include "proof/audit.hpp"
#include "proof/memory_functions.hpp"

// The child is sent here to make a system call on the tracer's behalf.
extern "C" void tensorlease_lone_system_call();
asm(".pushsection .text\ntensorlease_lone_system_call: syscall\nud2\n.popsection");

namespace tensorlease::test {

namespace {

constexpr int pause_signal = SIGUSR1;
constexpr int exited = 0;
constexpr long system_call_opcode = 0x050f;

template <typename Address, typename Data>
long trace(int request, pid_t pid, Address address, Data data) {
  errno = 0;
  const long result = ptrace(static_cast<__ptrace_request>(request), pid, address, data);
  if (errno != 0) require(false, "ptrace request ", request, " failed: ", std::strerror(errno));
  return result;
}

void expect_signal(int signal, int wanted) {
  require(signal == wanted, "the traced member stopped with signal ", signal, ", not ", wanted);
}

}  // namespace

Tracee::Tracee(std::span<std::byte> mapping, const std::function<void()>& body)
    : pid_(fork()),
      file_size_(mapping.size()),
      mappings_{reinterpret_cast<std::uint64_t>(mapping.data())} {
  require(pid_ >= 0, "cannot fork");
  if (pid_ == 0) {
    try {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      trace(PTRACE_TRACEME, 0, nullptr, nullptr);
      replace_memory_functions_only_in(mapping.data(), mapping.size());
      body();
    } catch (const std::exception& error) {
      dprintf(STDERR_FILENO, "in the traced member: %s\n", error.what());
      _exit(1);
    }
    _exit(0);
  }
  expect_signal(resume(PTRACE_TRACEME), pause_signal);
}

void Tracee::pause() { ::kill(getpid(), pause_signal); }

// Returns the signal that stops the child next. `PTRACE_TRACEME` stands for a child that runs.
int Tracee::resume(int request) {
  for (int status = 0;; request = request == PTRACE_TRACEME ? PTRACE_CONT : request) {
    if (request != PTRACE_TRACEME) trace(request, pid_, nullptr, nullptr);
    require(waitpid(pid_, &status, 0) == pid_, "cannot wait for the traced member");
    if (!WIFSTOPPED(status)) {
      pid_ = 0;
      require(status == 0, "the traced member failed, with wait status ", status);
      return exited;
    }
    if (WSTOPSIG(status) != SIGCHLD) return WSTOPSIG(status);
  }
}

user_regs_struct Tracee::registers() const {
  user_regs_struct values{};
  trace(PTRACE_GETREGS, pid_, nullptr, &values);
  return values;
}

void Tracee::protect(int protection) {
  const user_regs_struct saved = registers();
  for (const std::uint64_t mapping : mappings_) {
    user_regs_struct call = saved;
    call.rip = reinterpret_cast<std::uint64_t>(&tensorlease_lone_system_call);
    call.rax = SYS_mprotect;
    call.rdi = mapping;
    call.rsi = file_size_;
    call.rdx = protection;
    trace(PTRACE_SETREGS, pid_, nullptr, &call);
    expect_signal(resume(PTRACE_SINGLESTEP), SIGTRAP);
    require(registers().rax == 0, "cannot protect the traced member's mapping");
  }
  trace(PTRACE_SETREGS, pid_, nullptr, &saved);
}

std::uint64_t Tracee::fault_offset() const {
  siginfo_t info{};
  trace(PTRACE_GETSIGINFO, pid_, nullptr, &info);
  for (const std::uint64_t mapping : mappings_) {
    const std::uint64_t offset = reinterpret_cast<std::uint64_t>(info.si_addr) - mapping;
    if (offset < file_size_) return offset;
  }
  throw Violation("the traced member crashed");
}

void Tracee::set_debug_register(int index, std::uint64_t value) const {
  trace(PTRACE_POKEUSER, pid_, offsetof(user, u_debugreg) + index * sizeof(long), value);
}

Step::Kind Tracee::step_through_access(std::uint64_t address) {
  Step::Kind kind = Step::Kind::read;
  protect(PROT_READ);
  // A string instruction stops after each of its rounds.
  do {
    if (resume(PTRACE_SINGLESTEP) == SIGTRAP) continue;
    require(kind == Step::Kind::read, "the traced member crashed");
    kind = Step::Kind::write;
    protect(PROT_READ | PROT_WRITE);
  } while (registers().rip == address);
  protect(PROT_NONE);
  return kind;
}

// The kernel, and a child that it forks, must find the mappings as they really are.
int Tracee::step_through_system_call(const user_regs_struct& call) {
  protect(PROT_READ | PROT_WRITE);
  expect_signal(resume(PTRACE_SINGLESTEP), SIGTRAP);
  if (call.rax == SYS_kill) return resume(PTRACE_CONT);
  if (call.rax == SYS_mmap && call.rsi == file_size_) mappings_.push_back(registers().rax);
  if (call.rax == SYS_munmap) std::erase(mappings_, call.rdi);
  protect(PROT_NONE);
  return SIGTRAP;
}

Recording Tracee::record() {
  struct Instruction {
    bool is_system_call = false;
    std::uint32_t hits = 0;
  };
  std::unordered_map<std::uint64_t, Instruction> seen;
  Recording recording;
  protect(PROT_NONE);
  for (std::uint64_t previous = 0;;) {
    const user_regs_struct now = registers();
    const auto [place, is_new] = seen.try_emplace(now.rip);
    Instruction& instruction = place->second;
    if (is_new) {
      const long code = trace(PTRACE_PEEKTEXT, pid_, now.rip, nullptr);
      instruction.is_system_call = (code & 0xffff) == system_call_opcode;
    }
    if (std::exchange(previous, now.rip) != now.rip) {
      ++instruction.hits;
      ++recording.instructions;
    }

    Step step{Step::Kind::system_call, now.rip, instruction.hits - 1, now.rax, false};
    if (instruction.is_system_call) {
      if (step_through_system_call(now) == pause_signal) return recording;
      // The moment at which malloc asks for memory differs from run to run, and affects no other
      // process.
      if (now.rax != SYS_brk) recording.steps.push_back(step);
    } else if (const int signal = resume(PTRACE_SINGLESTEP); signal != SIGTRAP) {
      expect_signal(signal, SIGSEGV);
      step.detail = fault_offset();
      step.in_first_mapping = mappings_.size() == 1;
      step.kind = step_through_access(now.rip);
      recording.steps.push_back(step);
    }
  }
}

void Tracee::run_to(const Step& step) {
  constexpr int control = 7;
  constexpr const char* strayed = "the run strayed from the recording";
  set_debug_register(0, step.address);
  set_debug_register(control, 1);
  for (std::uint32_t hit = 0; hit <= step.earlier_hits; ++hit) {
    require(resume(PTRACE_CONT) == SIGTRAP, strayed);
  }
  set_debug_register(control, 0);

  if (step.kind == Step::Kind::system_call) {
    require(registers().rax == step.detail, strayed);
  } else if (step.in_first_mapping) {
    protect(PROT_NONE);
    require(resume(PTRACE_SINGLESTEP) == SIGSEGV && fault_offset() == step.detail, strayed);
    protect(PROT_READ | PROT_WRITE);
  }
}

void Tracee::run_to_pause() { expect_signal(resume(PTRACE_CONT), pause_signal); }

void Tracee::run_to_exit() { expect_signal(resume(PTRACE_CONT), exited); }

void Tracee::kill() noexcept {
  if (pid_ <= 0) return;
  ::kill(pid_, SIGKILL);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
}

}  // namespace tensorlease::test
