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

/// Keeps a stream open for a restarted sender.
struct SenderRestart {
  void format(Timeout wanted) noexcept {
    timeout.overwrite(wanted);
    all_gone.store(0);
  }

  Guarded<Timeout> timeout;
  /// When the senders were found to be all gone: | time in ms: 40 bits | hash of their words: 24 |
  /// The hash makes the time void once a sender has come, even if that sender dies at once.
  std::atomic<std::uint64_t> all_gone;
};

/// Throws `InvalidArgument` if too many senders are declared, or the timeout is negative.
void check_senders(std::optional<std::size_t> senders, std::optional<Timeout> restart_timeout);
/// Throws `InvalidArgument` if the wanted options differ from the values that a queue or a topic
/// has. A topic has all the options of a queue but those of tasks.
void check_same_stream_options(const QueueOptions& wanted, std::size_t capacity,
                               std::size_t senders, bool temporary, Timeout restart_timeout);

/// This process's part in ending the stream of a queue or a topic. A stream ends by `close`, or
/// once its declared senders are all gone. This class is thread-safe.
class StreamEnd : boost::noncopyable {
 public:
  /// The stream's fields in shared memory, which must outlive this object.
  struct Shared {
    std::atomic<std::uint32_t>& closed;
    std::span<SharedWord> senders;  ///< Each declared sender has a word, which is zero at first.
    SenderRestart& restart;
    ChannelEvent& readable;
    ChannelEvent& writable;
  };

  StreamEnd(const Member& member, Shared shared) noexcept : member_(member), shared_(shared) {}
  /// Stops sending, if this process had begun and has not begun again through a newer handle.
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
    if (is_marked_closed()) throw_closed();
  }
  [[nodiscard]] bool is_marked_closed() const noexcept { return shared_.closed.load() != 0; }
  /// Returns whether the stream has ended, and closes it first if its declared senders are all
  /// gone. Unless `probe_senders` is set, the senders' liveness locks are probed only now and then.
  bool is_closed(bool probe_senders) noexcept {
    return is_marked_closed() || (!shared_.senders.empty() && close_if_senders_gone(probe_senders));
  }

 private:
  /// The values of `Shared::closed`, which is 0 while the stream is open.
  enum Closed : std::uint8_t { by_call = 1, by_senders = 2 };

  [[noreturn]] void throw_closed() const;
  bool close_if_senders_gone(bool probe_senders) noexcept;
  [[nodiscard]] bool awaits_restart(std::uint64_t hash) const noexcept;
  void mark_closed(Closed cause) noexcept;
  [[nodiscard]] bool take_place(HoldWord self) const noexcept;
  void stop_counting_as_sender(bool has_finished) noexcept;

  const Member& member_;
  Shared shared_;
  std::atomic<HoldWord> sending_as_{};  // In a forked child, this is still the parent's word.
  RateLimiter probes_{std::chrono::milliseconds(20)};
};

}  // namespace tensorlease::detail
