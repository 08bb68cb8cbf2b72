// SPDX-License-Identifier: Apache-2.0
// Runs a program without the system calls that gVisor refuses.
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "support/newer_linux.hpp"
#include "support/sandbox.hpp"

int main(int argc, char** argv) {
  namespace test = tensorlease::test;
  if (argc < 2) {
    std::fputs("Usage: sandboxed PROGRAM [ARGUMENT...]\n", stderr);
    return 2;
  }
  test::refuse_hole_punching();
  test::intercept({SYS_openat, 2, O_TMPFILE | O_RDWR | O_CLOEXEC}, EOPNOTSUPP);
  test::intercept({SYS_pidfd_open}, ENOSYS);
  ::execvp(argv[1], argv + 1);
  std::perror(argv[1]);
  return 1;
}
