// SPDX-License-Identifier: Apache-2.0
// Points in this process's queued work that can be polled.
//
// The events and counters behind them come from pools that last as long as the process, because
// using an imported interprocess event is undefined once its original has been destroyed.
#pragma once

#include <optional>
#include <utility>

#include "driver/driver.hpp"

namespace tensorlease::detail {

/// Returns whether TENSORLEASE_CUDA_FENCE lets streams write and wait for counters in host memory.
/// Throws `InvalidArgument` for a bad value.
bool counters_are_allowed();

struct PooledEvent;

/// A point after the work that was queued when the object was made. The device's context must be
/// current in the calls that take a stream.
class StreamEvent {
 public:
  /// Records a point on `stream`. If `by_counter` is set and the device can write counters, the
  /// point is a counter in host memory, which is polled without a driver call.
  static StreamEvent on_stream(const Gpu& gpu, CUstream stream, bool by_counter);
  /// Records a point after the work on every stream, which needs a driver of CUDA 12.5 or later.
  /// This invalidates every capture on the device.
  static StreamEvent on_context(const Gpu& gpu);
  /// Records an event that other processes can open. Returns nothing if too many are pending.
  static std::optional<StreamEvent> interprocess(const Gpu& gpu, CUstream stream);

  StreamEvent(StreamEvent&& other) noexcept : pooled_(std::exchange(other.pooled_, nullptr)) {}
  StreamEvent& operator=(StreamEvent other) noexcept {
    std::swap(pooled_, other.pooled_);
    return *this;
  }
  /// An event that has not passed by now never returns to its pool.
  ~StreamEvent();

  /// Moves a point from `on_context` to the present. Call this only before `has_passed`.
  void record_context_again();
  /// After a fatal error in the context, a pending event never passes.
  [[nodiscard]] bool has_passed() noexcept;
  /// Returns the handle of an interprocess event. Call this only before `has_passed` has returned
  /// true.
  [[nodiscard]] const CUipcEventHandle& handle() const noexcept;

 private:
  explicit StreamEvent(PooledEvent* pooled) noexcept : pooled_(pooled) {}

  PooledEvent* pooled_;
};

}  // namespace tensorlease::detail
