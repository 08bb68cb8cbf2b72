// SPDX-License-Identifier: Apache-2.0
// Defines the constants of Linux that the headers of glibc 2.28 lack.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>

// NOLINTBEGIN(readability-identifier-naming): glibc chose these names
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
// NOLINTEND(readability-identifier-naming)
