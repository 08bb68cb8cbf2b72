// SPDX-License-Identifier: Apache-2.0
// This file has libFuzzer's entry points. The first argument is a corpus folder, which gets the
// target's seeds.
#include <filesystem>
#include <fstream>

#include "fuzz.hpp"

// NOLINTBEGIN(readability-identifier-naming): libFuzzer names these
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  if (*argc < 2 || (*argv)[1][0] == '-' || std::filesystem::is_regular_file((*argv)[1])) return 0;
  const std::filesystem::path corpus = (*argv)[1];
  std::filesystem::create_directories(corpus);
  int number = 0;
  for (const std::string& seed : tensorlease::fuzz::seeds()) {
    std::ofstream(corpus / ("seed" + std::to_string(number++)), std::ios::binary) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  tensorlease::fuzz::test_one({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
