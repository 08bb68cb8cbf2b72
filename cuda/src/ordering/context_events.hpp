// SPDX-License-Identifier: Apache-2.0
// Tells when all the work that was queued on a device at some moment has finished.
//
// Recording an event on a whole context invalidates every capture in it, and nothing tells whether
// one is under way. So the thread that drops a tensor records the event, and no background thread
// surprises the program with it. During an announced capture, the record is put off until the end.
//
// Requests are served in numbered rounds. All the requests of a round record the same event, which
// is polled only once the round is closed.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "ordering/stream_event.hpp"

namespace tensorlease::detail {

/// The process has one object of this class, which is never destroyed and is thread-safe.
class ContextEvents {
 public:
  static ContextEvents& get();
  /// Makes the records that a capture has put off. It does not initialise CUDA.
  static void catch_up() noexcept;
  /// Returns whether the driver is older than CUDA 12.5, so that rounds pass only by `synchronize`.
  static bool needs_synchronizing() { return driver().record_context.attempt == nullptr; }

  /// Returns the number of a round that covers all the work that is now queued on the device.
  std::uint64_t record(const Gpu& gpu) noexcept;
  [[nodiscard]] bool has_passed(std::uint64_t round) const noexcept {
    return round <= last_passed_.load();
  }

  /// Closes the open round and polls the closed ones. It repeats a record that has failed.
  void poll();
  /// Waits for the devices of the open round, and lets that round pass. The caller must have a
  /// `CaptureExclusion`.
  void synchronize();

 private:
  struct Round {
    std::uint64_t number;
    std::vector<std::optional<StreamEvent>> events{gpus().size()};
  };

  ContextEvents() = default;
  /// Returns whether no record is left to make. The caller must hold `mutex_`.
  bool record_wanted() noexcept;

  std::mutex synchronizing_;
  std::mutex mutex_;  // It guards the next three fields.
  std::vector<bool> wanted_ = std::vector<bool>(gpus().size());
  Round open_{1};
  std::deque<Round> closed_;
  std::atomic<std::uint64_t> last_requested_{0};
  std::atomic<std::uint64_t> last_passed_{0};
};

}  // namespace tensorlease::detail
