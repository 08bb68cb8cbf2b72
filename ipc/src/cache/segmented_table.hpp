// SPDX-License-Identifier: Apache-2.0
// `SegmentedTable`, an array in the heap that grows without moving its records.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "cache/cache_layout.hpp"
#include "tensorlease/core/named_object.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/core/tsan_annotations.hpp"

namespace tensorlease::detail {

/// A view of a table whose unused records are listed through the field `link`.
///
/// The first 32 segments have 64 records each. After that, each doubling of the table takes 16
/// segments, so at most a sixteenth of a large table has never been used.
template <typename Record, CacheLink Record::*link>
class SegmentedTable {
 public:
  SegmentedTable(const Region& region, SegmentedTableState& state) noexcept
      : base_(region.base()), state_(state) {}

  Record& operator[](std::uint32_t index) const noexcept {
    annotate_heap_acquire();
    const std::uint32_t shift = std::bit_width(index | (smallest_segment * 16)) - 5;
    const std::uint32_t segment = (index >> shift) + 16 * (shift - smallest_shift);
    return reinterpret_cast<Record*>(base_ + state_.offsets[segment])[index & ((1U << shift) - 1)];
  }
  [[nodiscard]] std::uint32_t unused() const noexcept { return state_.unused; }
  /// Returns the index after the last record.
  [[nodiscard]] std::uint32_t end() const noexcept { return start_of(state_.segments); }

  /// Takes `count` unused records, which stay linked to one another, and returns the first.
  std::uint32_t take(Transaction& transaction, std::uint32_t count) const noexcept {
    const std::uint32_t first = state_.first_unused;
    std::uint32_t last = first;
    for (std::uint32_t taken = 1; taken < count; ++taken) last = link_of(last).load();
    transaction.set(state_.first_unused, link_of(last).load());
    transaction.set(state_.unused, state_.unused - count);
    transaction.set(link_of(last), 0);
    return first;
  }

  /// Gives back the `count` records that are linked from `first`.
  void give_back(Transaction& transaction, std::uint32_t first,
                 std::uint32_t count) const noexcept {
    std::uint32_t last = first;
    for (std::uint32_t given = 1; given < count; ++given) last = link_of(last).load();
    list_as_unused(transaction, first, last, count);
  }

  /// Adds a segment, unless another member does so meanwhile or `wanted` records are unused by now.
  void grow(Member& member, const Context& context, std::uint32_t object_id,
            std::uint32_t wanted) const {
    const std::uint32_t segment = state_.segments;
    if (segment == SegmentedTableState::max_segments) {
      throw LimitError(cat("its keys and records have reached the limit of ",
                           format_bytes(std::uint64_t{end()} * sizeof(Record))));
    }
    const std::uint32_t start = start_of(segment);
    const std::uint32_t count = start_of(segment + 1) - start;
    const Storage storage = member.allocate(context, count * sizeof(Record));
    std::memset(storage.data(), 0, storage.size());
    // Relaxed: no other member sees the segment before this one takes and releases the lock.
    auto* records = reinterpret_cast<Record*>(storage.data());
    for (std::uint32_t at = 0; at + 1 < count; ++at) {
      (records[at].*link).store(start + at + 1, std::memory_order_relaxed);
    }

    Transaction transaction(context);
    if (state_.segments != segment || unused() >= wanted) return;
    attach_to_object(transaction, storage, object_id);
    state_.offsets[segment].overwrite(context.region.offset_of(records));
    transaction.set(state_.segments, segment + 1);
    const std::uint32_t first = std::max(start, 1U);
    list_as_unused(transaction, first, start + count - 1, start + count - first);
    transaction.commit();
  }

 private:
  static constexpr std::uint32_t smallest_shift = 6;
  static constexpr std::uint32_t smallest_segment = 1U << smallest_shift;

  static constexpr std::uint32_t start_of(std::uint32_t segment) noexcept {
    const std::uint32_t doublings = std::max(segment / 16, 1U) - 1;
    return (segment - 16 * doublings) << (smallest_shift + doublings);
  }
  static_assert(start_of(SegmentedTableState::max_segments) == 1U << 30);

  [[nodiscard]] CacheLink& link_of(std::uint32_t index) const noexcept {
    return (*this)[index].*link;
  }
  void list_as_unused(Transaction& transaction, std::uint32_t first, std::uint32_t last,
                      std::uint32_t count) const noexcept {
    transaction.set(link_of(last), state_.first_unused);
    transaction.set(state_.first_unused, first);
    transaction.set(state_.unused, state_.unused + count);
  }

  std::byte* base_;
  SegmentedTableState& state_;
};

}  // namespace tensorlease::detail
