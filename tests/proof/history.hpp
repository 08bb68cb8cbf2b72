// SPDX-License-Identifier: Apache-2.0
// Records when each call on one topic, catalog entry or cache key began and returned, and checks
// what a read may therefore return. Calls that overlap, or whose member died in them, may take
// effect in either order. Each check throws `Violation`.
#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace tensorlease::test {

/// A history starts as zero bytes, in memory that all the actors share.
class History {
 public:
  static constexpr std::size_t max_writes = 64;
  using Moment = std::uint32_t;
  /// A read finds a write's id, or nothing.
  using Found = std::optional<std::size_t>;

  /// Records what one subscription has received.
  struct Reader {
    Moment began = 0;  ///< These two are the times of the call that subscribed.
    Moment returned = 0;
    std::bitset<max_writes> had = {};
    Found last = {};
  };

  Moment now() noexcept { return before_all.returned + ++clock_; }
  [[nodiscard]] bool is_empty() const noexcept { return count_ == 0; }

  /// Records the start of a send, a publication or a removal, and returns its id.
  std::size_t begin_write(bool removes = false);
  void end_write(std::size_t id, bool accepted);
  /// Ends a write that may or may not have taken effect, such as an eviction.
  void end_uncertain_write(std::size_t id);
  /// Records that a publication returned this version, or that a read which began at `began` did.
  void note_version(std::size_t id, std::uint64_t version, Moment began);

  /// Checks a read of a `wait` topic: it skips no message, repeats none, and agrees with every
  /// other subscriber's order.
  void check_next(Reader& reader, Found found, Moment began);
  /// Checks a read of a `latest` topic: it is not stale, is no repeat, and is empty only if no
  /// message is new.
  void check_latest(Reader& reader, Found found, Moment began);
  /// Checks a read of a catalog entry or a cache key: it is not stale, and is empty only if the
  /// entry may have been removed.
  void check_entry(Found found, Moment began);

 private:
  struct Write {
    Moment began;
    Moment returned;  // This is 0 unless the write was accepted.
    bool removes;
    bool refused;
    bool is_uncertain;
    bool was_read;
    std::size_t successor;  // This is the next write's id plus 1, or 0 if that is not known.
    std::uint64_t version;
    Moment version_known;
  };

  // This write stands for the empty initial state.
  static constexpr Write before_all{0, 1, true, false, false, false, 0, 0, 0};

  static bool ended_before(const Write& write, Moment moment) noexcept {
    return write.returned != 0 && write.returned < moment;
  }
  [[nodiscard]] bool may_be_latest(const Write& write, Moment moment) const;
  void note_read(std::size_t id);
  void add(Reader& reader, std::size_t id);

  Moment clock_;
  std::size_t count_;
  std::array<Write, max_writes> writes_;
};

}  // namespace tensorlease::test
