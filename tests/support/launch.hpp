// SPDX-License-Identifier: Apache-2.0
// Starts this program again, in private namespaces if asked.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace tensorlease::test {

/// Says what a child and its descendants do not share with the machine. Their user stays the same.
struct Isolation {
  /// If set, the child has an empty /dev/shm of this many bytes or, if 0, no /dev/shm at all.
  std::optional<std::size_t> dev_shm = std::nullopt;
  /// If set, the child is process 1 of a new pid namespace.
  bool pids = false;
};

/// Returns why the kernel refuses `isolation` here, or an empty string if it does not.
std::string refusal(const Isolation& isolation);

/// Runs this program with `arguments` and the descriptors in `kept`. No fork handler runs, so the
/// new process inherits nothing from the library. It is killed when the calling thread ends.
pid_t launch(std::vector<std::string> arguments, const std::vector<int>& kept,
             const Isolation& isolation);

}  // namespace tensorlease::test

/// Skips the test, with the reason, where the kernel refuses the given `Isolation`.
#define SKIP_IF_REFUSED(...)                                                           \
  if (const std::string why = ::tensorlease::test::refusal(__VA_ARGS__); !why.empty()) \
  GTEST_SKIP() << why
