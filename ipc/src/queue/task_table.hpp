// SPDX-License-Identifier: Apache-2.0
// The messages that were taken from a queue as tasks, and the steps on them, none of which waits.
//
// A task leaves its cell for a record of this table, so that a slow task does not stop the ring.
// Each record has one word with a state, a count of attempts and a member:
//
//   free -CAS-> reserved -> running -> releasing -> free
//                             |  ^
//                             v  | CAS
//                            waiting
//
// The taker reserves a record, notes the cell's position there, and stamps the cell `leased` with
// the record's index. From that CAS on, the message belongs to the record. The taker then copies
// the message, hands its holds over to the record, stores `running`, and only then empties the
// cell.
//
// Only the member that the word names may touch the record or its leased cell. If that member dies,
// another takes the word with a CAS and repeats the step that was under way. An unfinished task
// then passes through `returning` to `waiting`, where any receiver may claim it.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "queue/ring.hpp"

namespace tensorlease::detail {

/// The word that says what is happening to a task:
///   | the low bits of the member's epoch: 33 bits | its id: 12 | attempts: 16 | state: 3 |
class TaskWord {
 public:
  enum class State : std::uint8_t { free, reserved, running, returning, waiting, releasing };

  constexpr TaskWord() noexcept = default;
  constexpr TaskWord(State state, std::uint32_t attempts, HoldWord member = {}) noexcept
      : bits_(((member.serial() * max_members + member.id()) << 19) | (attempts << 3) |
              static_cast<std::uint8_t>(state)) {}

  [[nodiscard]] constexpr State state() const noexcept { return static_cast<State>(bits_ & 7); }
  [[nodiscard]] constexpr std::uint32_t attempts() const noexcept { return (bits_ >> 3) & 0xffff; }
  [[nodiscard]] constexpr std::uint32_t member_id() const noexcept {
    return (bits_ >> 19) % max_members;
  }
  [[nodiscard]] constexpr bool has_member() const noexcept {
    return state() != State::free && state() != State::waiting;
  }
  [[nodiscard]] constexpr bool names(HoldWord member) const noexcept {
    return member && *this == TaskWord(state(), attempts(), member);
  }
  friend constexpr bool operator==(TaskWord, TaskWord) noexcept = default;

 private:
  std::uint64_t bits_ = 0;
};
static_assert(std::atomic<TaskWord>::is_always_lock_free);

struct alignas(cache_line) TaskRecord {
  std::atomic<TaskWord> word;
  Guarded<std::uint64_t> position;  ///< The position of the cell that the task came from.
  MessageBytes message;
};
static_assert(sizeof(TaskRecord) == 320);

/// A view of one queue's tasks. The caller must have the queue's named object open or hold the cold
/// lock, except to call `add_to`.
class TaskTable {
 public:
  /// Each segment has twice as many records as the last.
  static constexpr std::uint32_t first_segment = 16;
  static constexpr std::uint32_t max_records =
      (first_segment << TaskState::max_segments) - first_segment;

  explicit TaskTable(const Ring& ring) noexcept : ring_(ring), state_(ring.body().tasks) {}

  /// Returns the number of records, which is 0 until the queue's first `take`.
  [[nodiscard]] std::uint32_t size() const noexcept { return state_.records.load(); }
  [[nodiscard]] TaskRecord& record(std::uint32_t index) const noexcept;
  /// Returns the word that holds the storages of a record's message.
  [[nodiscard]] HoldWord holder(std::uint32_t index) const noexcept;
  /// Adds records, unless another member has added some since the table had `seen_size`.
  void grow(Member& member, const Context& context, std::uint32_t seen_size) const;

  /// Reserves a free record, searching from `start`.
  [[nodiscard]] std::optional<std::uint32_t> reserve(HoldWord self,
                                                     std::uint32_t start) const noexcept;
  /// Moves the message of a full cell to a reserved record, and begins its first attempt. Returns
  /// false if another receiver has taken the message.
  [[nodiscard]] bool take_from(HoldWord self, std::uint32_t index,
                               const Ring::Claim& cell) const noexcept;
  /// Claims a task that waits, searching from `start`. Its record is then `returning`.
  [[nodiscard]] std::optional<std::uint32_t> claim_waiting(HoldWord self,
                                                           std::uint32_t start) const noexcept;
  /// These calls change a record that the caller has.
  void set(std::uint32_t index, TaskWord word) const noexcept;
  void put_back(std::uint32_t index, std::uint32_t attempts) const noexcept;
  void finish(HoldWord self, std::uint32_t index) const noexcept;
  void free_record(std::uint32_t index) const noexcept;

  /// Completes what a dead member was doing with a record, so that its task waits again.
  void repair(HoldWord self, std::uint32_t index) const noexcept;
  void repair_all(HoldWord self) const noexcept;
  /// Does `repair_all`, unless some member has just done it.
  void repair_if_due(HoldWord self) const noexcept;

  /// Returns whether a receiver of a closed and drained queue should wait for a task that may come
  /// back. A member that has an unfinished task itself waits for no other member's, or two such
  /// members would wait for each other.
  [[nodiscard]] bool keeps_stream_open(HoldWord self) const noexcept;
  [[nodiscard]] std::uint32_t count_waiting() const noexcept;
  /// Adds the tasks to a queue's statistics.
  void add_to(QueueStats& stats) const;

 private:
  [[nodiscard]] std::optional<Ring::Claim> leased_cell(std::uint32_t index) const noexcept;
  void copy_from(const Ring::Claim& cell, std::uint32_t index) const noexcept;
  void take_over(HoldWord self, std::uint32_t index, TaskWord dead) const noexcept;
  void announce_return() const noexcept;

  const Ring& ring_;
  TaskState& state_;
};

}  // namespace tensorlease::detail
