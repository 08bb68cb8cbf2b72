// SPDX-License-Identifier: Apache-2.0
// A fixture that runs code under a real cgroup's memory limit.
#pragma once

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <functional>
#include <string>

#include "support/child.hpp"
#include "support/system.hpp"

namespace tensorlease::test {

inline bool write_control(const std::string& file, std::size_t number) {
  return static_cast<bool>(std::ofstream(file) << number << std::flush);
}

/// Makes a cgroup inside this process's own, so that every outer limit still applies.
struct UnderACgroupLimit : ::testing::Test {
  static constexpr std::size_t limit = 256 * mib;

  void SetUp() override {
    if (sanitized) GTEST_SKIP() << "sanitizers take memory of their own for each page";
    std::ifstream groups("/proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
      const bool unified = line.starts_with("0::");
      if (!unified && line.find(":memory:") == std::string::npos) continue;
      folder = (unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory") +
               line.substr(line.find('/')) + "/" + unique_name();
      const std::string file = folder + (unified ? "/memory.max" : "/memory.limit_in_bytes");
      if (mkdir(folder.c_str(), 0700) != 0) continue;
      if (access(file.c_str(), W_OK) == 0 && write_control(file, limit)) return;
      rmdir(folder.c_str());
    }
    GTEST_SKIP() << "this process may not make a cgroup with a memory limit";
  }
  void TearDown() override { rmdir(folder.c_str()); }

  void run_inside(const std::function<void()>& body) const {
    Child::fork([&](Parent&) {
      ASSERT_TRUE(write_control(folder + "/cgroup.procs", getpid()));
      body();
    }).join();
  }

  std::string folder;
};

}  // namespace tensorlease::test
