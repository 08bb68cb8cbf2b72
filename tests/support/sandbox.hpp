// SPDX-License-Identifier: Apache-2.0
// Imitates a sandbox that lacks system calls. Use it only in a child, since it cannot be undone.
#pragma once

#include <cstdint>
#include <optional>

namespace tensorlease::test {

/// Selects the system calls that a seccomp filter answers in the kernel's place.
struct Call {
  long number;
  /// If this position is set, only calls whose argument there equals `value` are selected.
  std::optional<int> argument = std::nullopt;
  std::uint32_t value = 0;
};

/// From now on, in every thread and descendant, `call` does nothing and fails with `error`. With 0
/// it seems to succeed.
void intercept(const Call& call, int error);

/// Refuses both ways to give a file's pages back, as gVisor does.
void refuse_hole_punching();

/// In the programs that this process starts, a file's holes count as memory, and a socket's peer
/// has the caller's credentials, as in gVisor. A sanitizer's runtime refuses to start then.
void preload_gvisor_answers();

}  // namespace tensorlease::test
