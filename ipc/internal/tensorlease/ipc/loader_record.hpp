// SPDX-License-Identifier: Apache-2.0
// The counters to which a data loader's trainer and workers add their times.
//
// A published record is the body of a named object, so that `tensorlease top` can read it. Nobody
// waits for a record, and nothing but statistics depends on it. Each total is one atomic word, so a
// death leaves nothing to repair. The record, and each piece of work in progress, names its member
// and counts only while that member lives.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "tensorlease/domain.hpp"
#include "tensorlease/ipc/loader_stats.hpp"

namespace tensorlease::detail {

/// What a trainer or a worker is doing. Each phase but `none` has a total in `LoaderStats`.
enum class LoaderPhase : std::uint8_t { none, dataset, collation, wait, trainer };

/// One loader's counters. This class is thread-safe. In a forked child, a published record that the
/// child has inherited can be read, and ignores all else.
class TENSORLEASE_API LoaderRecord {
 public:
  using Pointer = std::shared_ptr<LoaderRecord>;

  /// Returns a record in this process's own memory.
  static Pointer make_private(std::string_view id, std::string_view dataset);
  /// Returns a record in `domain` that continues from the private record `totals`. As it is
  /// destroyed, it stops being listed and writes its counts back to `totals`.
  static Pointer publish(const Domain& domain, Pointer totals);
  /// Opens a published record for a worker. Returns null if there is none.
  static Pointer find(const Domain& domain, std::string_view id);

  struct State;
  explicit LoaderRecord(std::unique_ptr<State> state) noexcept;
  ~LoaderRecord();
  LoaderRecord(const LoaderRecord&) = delete;
  LoaderRecord& operator=(const LoaderRecord&) = delete;

  /// Leaves out the trainer's time since its last batch, as its loop may have ended.
  [[nodiscard]] LoaderStats read() const;
  /// Says that this process begins an epoch. An older iterator may have outlived its loop, so the
  /// trainer's time since that iterator's last batch counts only if it takes another.
  void begin_epoch() noexcept;
  void set_workers(std::uint32_t count) noexcept;
  void add_batch() noexcept;
  void add_copied_bytes(std::uint64_t bytes) noexcept;
  /// Returns whether a sample that took this many nanoseconds is the slowest so far.
  [[nodiscard]] bool is_slowest(std::uint64_t time) const noexcept;
  /// Records a sample if it is the slowest, by its index or, unless that is empty, by `key`.
  void add_sample(std::uint64_t time, std::uint64_t index, std::string_view key) noexcept;

 private:
  friend class PhaseClock;
  std::unique_ptr<State> state_;
};

/// Adds the time that one trainer or one worker spends in each phase to a record. Only one thread
/// at a time may use a clock.
class TENSORLEASE_API PhaseClock {
 public:
  /// The number of the trainer's clock. A worker's number is its id.
  static constexpr std::int32_t trainer = -1;

  PhaseClock(LoaderRecord::Pointer record, std::int32_t number) noexcept;
  ~PhaseClock() { enter(LoaderPhase::none, now()); }
  PhaseClock(const PhaseClock&) = delete;
  PhaseClock& operator=(const PhaseClock&) = delete;

  /// Returns the monotonic time in nanoseconds.
  static std::uint64_t now() noexcept;
  /// Ends the current phase at `time`, and begins `phase`.
  void enter(LoaderPhase phase, std::uint64_t time) noexcept;
  [[nodiscard]] LoaderPhase phase() const noexcept { return phase_; }
  [[nodiscard]] LoaderRecord& record() const noexcept { return *record_; }

 private:
  LoaderRecord::Pointer record_;
  std::uint32_t lane_;
  LoaderPhase phase_ = LoaderPhase::none;
  std::uint64_t start_ = 0;
};

}  // namespace tensorlease::detail
