// SPDX-License-Identifier: Apache-2.0
// Counts the announced captures and the exclusions.
#include "driver/captures.hpp"

#include <atomic>
#include <thread>

#include "tensorlease/error.hpp"

namespace tensorlease::detail {

namespace {

// Each side raises its own count before it reads the other's, so at least one sees the other.
constinit std::atomic<int> captures{0};
constinit std::atomic<int> exclusions{0};

}  // namespace

void announce_capture() {
  ++captures;
  // A forked child has the count of threads that it does not have.
  while (exclusions.load() != 0 && !is_forked_from_cuda()) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void withdraw_capture() noexcept { --captures; }

bool is_capture_announced() noexcept { return captures.load() != 0; }

bool is_capturing(CUstream stream) {
  if (!is_capture_announced()) return false;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  // The default stream gives this error while a blocking stream captures.
  return driver().get_capture_status.fails_with(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, stream,
                                                &status) ||
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void refuse_send_if_capturing(const Gpu& gpu, CUstream stream) {
  if (!is_capture_announced()) return;
  const CurrentContext context(gpu);
  if (is_capturing(stream)) {
    throw InvalidArgument("a GPU tensor cannot be sent while its stream is capturing a CUDA graph");
  }
}

CaptureExclusion::CaptureExclusion() noexcept : in_force_(!is_capture_announced()) {
  if (!in_force_) return;
  ++exclusions;
  in_force_ = !is_capture_announced();
  if (!in_force_) --exclusions;
}

CaptureExclusion::~CaptureExclusion() {
  if (in_force_) --exclusions;
}

}  // namespace tensorlease::detail
