// SPDX-License-Identifier: Apache-2.0
// This file defines an owner for a file descriptor.
#pragma once

#include <unistd.h>

#include "support/process.hpp"

namespace bench {

/// Owns the descriptor that the system call `call` returned. The constructor throws if the call
/// failed.
class Descriptor {
 public:
  Descriptor(int descriptor, const char* call) : descriptor_(descriptor) {
    check_call(descriptor >= 0, call);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(descriptor_); }

  [[nodiscard]] int get() const noexcept { return descriptor_; }

 private:
  int descriptor_;
};

}  // namespace bench
