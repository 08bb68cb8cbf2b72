// SPDX-License-Identifier: Apache-2.0
// This preloaded library imitates two answers of gVisor that differ from Linux's without being
// errors. A seccomp filter cannot give such answers.
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#pragma GCC visibility push(default)

// Holes count as if they took memory.
extern "C" int fstat(int fd, struct stat* buf) noexcept {
  const auto result = static_cast<int>(syscall(SYS_fstat, fd, buf));
  if (result == 0) buf->st_blocks = buf->st_size / 512;
  return result;
}

// The peer's credentials are the caller's.
extern "C" int getsockopt(int fd, int level, int optname, void* optval,
                          socklen_t* optlen) noexcept {
  if (level != SOL_SOCKET || optname != SO_PEERCRED) {
    return static_cast<int>(syscall(SYS_getsockopt, fd, level, optname, optval, optlen));
  }
  *static_cast<ucred*>(optval) = {getpid(), geteuid(), getegid()};
  return 0;
}

#pragma GCC visibility pop
