// SPDX-License-Identifier: Apache-2.0
// This file implements the imitated sandbox of sandbox.hpp.
#include "support/sandbox.hpp"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>

#include "support/system.hpp"

namespace tensorlease::test {

void intercept(const Call& call, int error) {
  constexpr std::size_t low_half = std::endian::native == std::endian::little ? 0 : 4;
  const auto argument = static_cast<std::uint32_t>(
      offsetof(seccomp_data, args) + sizeof(std::uint64_t) * call.argument.value_or(0) + low_half);
  const std::uint8_t if_it_differs = call.argument ? 1 : 0;
  std::array<sock_filter, 6> code{{
      {BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
      {BPF_JMP | BPF_JEQ | BPF_K, 0, 3, static_cast<std::uint32_t>(call.number)},
      {BPF_LD | BPF_W | BPF_ABS, 0, 0, argument},
      {BPF_JMP | BPF_JEQ | BPF_K, 0, if_it_differs, call.value},
      {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | static_cast<std::uint32_t>(error)},
      {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW},
  }};
  const sock_fprog filter{code.size(), code.data()};
  checked(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
  const long result =
      ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter);
  checked(result == 0 ? 0 : -1, "seccomp");
}

void refuse_hole_punching() {
  intercept({SYS_fallocate, 1, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE}, EOPNOTSUPP);
  intercept({SYS_madvise, 2, MADV_REMOVE}, ENOSYS);
}

void preload_gvisor_answers() { set_environment("LD_PRELOAD", GVISOR_ANSWERS); }

}  // namespace tensorlease::test
