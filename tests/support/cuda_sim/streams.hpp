// SPDX-License-Identifier: Apache-2.0
// This file declares streams and their queued work. A thread of the driver runs the work, and so
// does any caller that waits for it or queries it. An asynchronous call never runs the work that it
// queues.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "support/cuda_sim/driver.hpp"

namespace cuda_sim {

struct Capture;
struct Range;

struct Work {
  /// The step is tried until it returns true.
  std::function<bool()> step;
  std::vector<const Range*> uses = {};
  bool runs_after_fault = false;
};

struct Stream : std::enable_shared_from_this<Stream> {
  enum class Kind { legacy, blocking, non_blocking };

  Stream(int on, Kind of) : device(on), kind(of) {}

  int device;
  Kind kind;
  std::uint64_t id = new_id();
  int priority = 0;
  std::shared_ptr<Capture> capture;
  std::deque<Work> queue;
  std::uint64_t done = 0;
};

void start_device();
void wake_device();

std::shared_ptr<Stream> find_stream(CUstream handle);
/// Returns a new stream that starts when all that is now queued on the device has run.
std::shared_ptr<Stream> after_all(int device);

/// Returns whether one of the streams is the legacy stream, and the other is a blocking stream.
bool are_ordered(const Stream& one, const Stream& other);
/// Returns whether work that is queued now would have nothing to wait for.
bool is_clear(const Stream& stream);
void enqueue(Stream& stream, Work work);
/// Runs what can run now.
void make_progress();
/// Gives up the mutex while it waits, and fails the call after a fault.
void wait_until(const std::function<bool()>& condition);
/// Waits for what is now queued.
void finish(Stream& stream);
/// Waits for what is now queued on every device, and keeps the calls of other threads waiting.
void drain_under_lock();
void wait_for_driver_lock();
/// Waits for the host functions that are running or ready to run.
void wait_for_host_functions();
bool is_in_use(const Range& range);

}  // namespace cuda_sim
