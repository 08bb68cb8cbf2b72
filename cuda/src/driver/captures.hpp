// SPDX-License-Identifier: Apache-2.0
// Keeps the calls that would break a CUDA graph capture apart from the captures that the program
// has announced with a `cuda::CaptureGuard`. The driver cannot tell whether any stream captures.
#pragma once

#include "driver/driver.hpp"

namespace tensorlease::detail {

/// Announces a capture, and waits until no `CaptureExclusion` is in force.
void announce_capture();
void withdraw_capture() noexcept;
[[nodiscard]] bool is_capture_announced() noexcept;

/// Returns whether an announced capture would swallow the work that is queued on `stream`. It calls
/// the driver only while a capture is announced. The stream's context must be current.
[[nodiscard]] bool is_capturing(CUstream stream);
/// Throws `InvalidArgument` if `stream` is capturing in that way.
void refuse_send_if_capturing(const Gpu& gpu, CUstream stream);

/// If it converts to true, no announced capture is under way or begins until it is destroyed. The
/// constructor never waits for a capture to end.
class CaptureExclusion : boost::noncopyable {
 public:
  CaptureExclusion() noexcept;
  ~CaptureExclusion();

  explicit operator bool() const noexcept { return in_force_; }

 private:
  bool in_force_;
};

}  // namespace tensorlease::detail
