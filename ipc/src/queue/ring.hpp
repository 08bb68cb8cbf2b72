// SPDX-License-Identifier: Apache-2.0
// A queue's shared state, and the steps on that state, none of which waits.
//
// Each cell is stamped with a lap, a state and a member. On lap n the stamp goes through
//
//   empty(n) -CAS-> writing(n, sender) -> full(n) -CAS-> reading(n, receiver) -> empty(n + 1)
//
// Head and tail are only hints: whoever finds either pointing at a taken cell advances it. If a
// cell's member dies, any other member changes the stamp to reading(n, self) with a CAS, releases
// the cell's holds, and empties the cell. A message that is taken as a task has its cell stamped
// `leased` instead of `reading`; task_table.hpp describes that.
//
// An unbounded queue is a series of rings, or levels, each twice the size of the last. A sender
// that would take a level's last empty cell stamps the cell `moved` instead, and everyone who
// reaches that cell goes on to the next level. Levels stay until the queue ends, so a slow member
// never looks at freed memory.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "channel/channel_event.hpp"
#include "channel/stream_end.hpp"
#include "message/encoded_message.hpp"
#include "tensorlease/core/region.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"

namespace tensorlease::detail {

/// The word that says what is happening in a cell:
///   | lap: 32 bits | the low bits of the member's epoch: 17 | its id: 12 | state: 3 |
/// A leased cell has the index of a task's record in place of the member.
class Stamp {
 public:
  enum class State : std::uint8_t { empty, writing, full, reading, moved, leased };

  constexpr Stamp() noexcept = default;
  constexpr Stamp(std::uint32_t lap, State state, HoldWord member = {}) noexcept
      : bits_((std::uint64_t{lap} << 32) | member_bits(member) | static_cast<std::uint8_t>(state)) {
  }
  [[nodiscard]] static constexpr Stamp leased(std::uint32_t lap, std::uint32_t record) noexcept {
    Stamp stamp(lap, State::leased);
    stamp.bits_ |= record << 3;
    return stamp;
  }

  [[nodiscard]] constexpr std::uint32_t lap() const noexcept {
    return static_cast<std::uint32_t>(bits_ >> 32);
  }
  [[nodiscard]] constexpr State state() const noexcept { return static_cast<State>(bits_ & 7); }
  [[nodiscard]] constexpr std::uint32_t member_id() const noexcept {
    return (bits_ >> 3) % max_members;
  }
  [[nodiscard]] constexpr std::uint32_t task_record() const noexcept {
    return static_cast<std::uint32_t>(bits_) >> 3;
  }
  [[nodiscard]] constexpr bool is_busy() const noexcept {
    return state() == State::writing || state() == State::reading || state() == State::leased;
  }
  friend constexpr bool operator==(Stamp, Stamp) noexcept = default;

 private:
  static constexpr std::uint32_t member_bits(HoldWord member) noexcept {
    return static_cast<std::uint32_t>((member.serial() * max_members + member.id()) << 3);
  }

  std::uint64_t bits_ = 0;
};
static_assert(std::atomic<Stamp>::is_always_lock_free);

struct alignas(cache_line) Cell {
  std::atomic<Stamp> stamp;
  MessageBytes message;
};
static_assert(sizeof(Cell) == 256);

struct Level {
  /// The offset of the level's cells in the file, or 0 until the level exists.
  std::atomic<std::uint64_t> offset;
  Guarded<std::uint64_t> first_serial;
  Guarded<std::uint64_t> messages_before;
};

/// What a queue's body has of its `TaskTable`.
struct TaskState {
  static constexpr std::uint32_t max_segments = 12;
  struct Segment {
    Guarded<std::uint64_t> offset;  ///< The offset of the segment's records in the file.
    Guarded<std::uint64_t> first_serial;
  };

  std::atomic<std::uint32_t> records;  ///< Raising this number publishes a segment.
  Guarded<std::uint32_t> max_attempts;
  /// This rises after a task has begun to wait, which tells receivers to search the table.
  std::atomic<std::uint64_t> returns;
  std::atomic<std::uint64_t> failed;
  std::atomic<std::uint32_t> last_repair;  ///< The period in which the takers were last probed.
  std::array<Segment, max_segments> segments;
};

/// The body of a queue's named object. The queue's control storage has the cells of level 0, and
/// then a word for each declared sender.
struct QueueBody {
  static constexpr std::uint32_t max_levels = 20;

  Guarded<std::uint32_t> cells;  ///< The number of cells in level 0.
  Guarded<std::uint32_t> unbounded;
  Guarded<std::uint32_t> senders;
  Guarded<std::uint32_t> temporary;
  std::atomic<std::uint32_t> closed;
  std::array<Level, max_levels> levels;
  SenderRestart restart;
  TaskState tasks;
  // The tail and the head are positions:
  //   | level: 5 bits | earlier messages in that level: 59 bits |
  // They are two cache lines apart, because processors fetch lines in pairs.
  alignas(cache_line) std::atomic<std::uint64_t> tail;
  alignas(cache_line) ChannelEvent readable;
  alignas(cache_line) std::atomic<std::uint64_t> head;
  alignas(cache_line) ChannelEvent writable;
};
static_assert(sizeof(QueueBody) <= sizeof(ObjectRecord::body));

/// A view of one queue. The caller must have the queue's named object open or hold the cold lock,
/// except to call `stats`.
class Ring {
 public:
  /// A cell that the caller has stamped.
  struct Claim {
    Cell* cell = nullptr;
    std::uint64_t position = 0;
    std::uint32_t lap = 0;
    HoldWord holder;  ///< This word holds the storages of a message in the cell.
  };
  enum class Outcome : std::uint8_t {
    claimed,
    none,        ///< There is no room, or no message.
    busy,        ///< A live member is in the middle of the cell that is needed.
    needs_level  ///< The caller must call `add_level`.
  };

  Ring(const Region& region, std::uint32_t object_id) noexcept;

  [[nodiscard]] QueueBody& body() const noexcept { return body_; }
  [[nodiscard]] const Region& region() const noexcept { return region_; }
  [[nodiscard]] std::uint32_t object_id() const noexcept { return object_id_; }
  static void format_cells(std::byte* cells, std::uint64_t count) noexcept;
  /// Fills in all of the body but the options. The option `cells` must be set already.
  void format_body(std::uint64_t cells_offset) const noexcept;

  [[nodiscard]] Claim locate(std::uint64_t position) const noexcept;
  Outcome claim_to_write(HoldWord self, Claim& claim) const noexcept;
  void publish(const Claim& claim) const noexcept;
  /// Finds the next full cell without stamping it.
  Outcome find_message(HoldWord self, Claim& claim) const noexcept;
  Outcome claim_to_read(HoldWord self, Claim& claim) const noexcept;
  /// Empties a cell that was read, or a claimed cell that will not be written after all.
  void free_cell(const Claim& claim) const noexcept;
  void advance_head(const Claim& claim) const noexcept;
  /// Returns whether no message waits or is being written.
  [[nodiscard]] bool is_drained(HoldWord self) const noexcept;
  /// These two return whether a claim is worth trying. They read the stamps, since the head and the
  /// tail move only after the notification.
  [[nodiscard]] bool has_message(HoldWord self) const noexcept;
  [[nodiscard]] bool has_room(HoldWord self) const noexcept;

  /// Makes the level that follows the level of `position`, unless another member has made it.
  void add_level(Member& member, const Context& context, std::uint64_t position) const;
  /// Releases the holds of every cell that a dead member left busy, and empties those cells. The
  /// search covers the queue's cells or the domain's holds, whichever are fewer. So a dead member's
  /// cell that has no holds, and that others have passed, may be left to whoever reaches the cell
  /// next.
  void repair_all(HoldWord self) const noexcept;
  [[nodiscard]] QueueStats stats() const noexcept;

 private:
  [[nodiscard]] std::uint64_t cells_in(std::uint32_t level) const noexcept {
    return std::uint64_t{body_.cells} << level;
  }
  [[nodiscard]] std::uint32_t count_levels() const noexcept;
  void advance_past(std::atomic<std::uint64_t>& end, std::uint64_t position,
                    Stamp stamp) const noexcept;
  [[nodiscard]] bool spin_or_repair(HoldWord self, const Claim& at, Stamp stamp) const noexcept;
  [[nodiscard]] bool repair(HoldWord self, Claim at, Stamp stamp) const noexcept;
  void repair_if_busy(HoldWord self, std::uint64_t position) const noexcept;
  void repair_cells_with_holds(HoldWord self, std::uint32_t levels) const noexcept;

  const Region& region_;
  std::uint32_t object_id_;
  QueueBody& body_;
};

}  // namespace tensorlease::detail
