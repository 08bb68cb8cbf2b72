// SPDX-License-Identifier: Apache-2.0
//
// Defines how the loader and the trainer print an error.
#pragma once

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <exception>
#include <string>

namespace fashion_mnist {

/// Prints an error as one line, and returns the exit status for it. A path in the message may hold
/// control characters, which must not reach the terminal.
inline int report_error(const char* program, const std::exception& error) {
  std::string text = error.what();
  std::replace_if(
      text.begin(), text.end(), [](unsigned char byte) { return std::iscntrl(byte) != 0; }, '?');
  std::fprintf(stderr, "%s: %s\n", program, text.c_str());
  return 1;
}

}  // namespace fashion_mnist
