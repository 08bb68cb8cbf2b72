// SPDX-License-Identifier: Apache-2.0
// How the stream of a queue or a topic ends.
#pragma once

#include <atomic>
#include <cstddef>
#include <optional>
#include <span>

#include "channel/channel_event.hpp"
#include "tensorlease/core/member.hpp"
#include "tensorlease/queue.hpp"

namespace tensorlease::detail {

/// Throws `InvalidArgument` if too many senders are declared.
void check_sender_count(std::optional<std::size_t> senders);
/// Throws `InvalidArgument` if the wanted options differ from the values that a queue or a topic
/// has. A topic has all the options of a queue.
void check_same_stream_options(const QueueOptions& wanted, std::size_t capacity,
                               std::size_t senders, bool temporary);

/// This process's part in ending the stream of a queue or a topic. A stream ends by `close`, or
/// once its declared senders are all gone. This class is thread-safe.
class StreamEnd : boost::noncopyable {
 public:
  /// The stream's fields in shared memory, which must outlive this object.
  struct Shared {
    std::atomic<std::uint32_t>& closed;
    std::span<SharedWord> senders;  ///< Each declared sender has a word, which is zero at first.
    ChannelEvent& readable;
    ChannelEvent& writable;
  };

  StreamEnd(const Member& member, Shared shared) noexcept : member_(member), shared_(shared) {}
  /// Finishes sending, if this process had begun and has not begun again through a newer handle.
  ~StreamEnd();

  void close();
  void begin_sending();
  void finish_sending();
  /// Begins sending, unless this process has begun or no senders are declared. Every send calls
  /// this.
  void count_as_sender(HoldWord self) {
    // Relaxed: a stale value only leads to the slower check.
    if (!shared_.senders.empty() && sending_as_.load(std::memory_order_relaxed) != self) {
      begin_sending();
    }
  }

  /// Throws `ClosedError` if the stream has ended.
  void check_open() const {
    member_.check_joined();
    if (is_marked_closed()) throw ClosedError("it is closed");
  }
  [[nodiscard]] bool is_marked_closed() const noexcept { return shared_.closed.load() != 0; }
  /// Returns whether the stream has ended, and closes it first if its declared senders are all
  /// gone. Unless `probe_senders` is set, the senders' liveness locks are probed only now and then.
  bool is_closed(bool probe_senders) noexcept {
    return is_marked_closed() || (!shared_.senders.empty() && close_if_senders_gone(probe_senders));
  }

 private:
  bool close_if_senders_gone(bool probe_senders) noexcept;
  void mark_closed() noexcept;
  void stop_counting_as_sender() noexcept;

  const Member& member_;
  Shared shared_;
  std::atomic<HoldWord> sending_as_{};  // In a forked child, this is still the parent's word.
  RateLimiter probes_{std::chrono::milliseconds(20)};
};

}  // namespace tensorlease::detail
