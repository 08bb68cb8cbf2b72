// SPDX-License-Identifier: Apache-2.0
// Decides which idle chunks keep their pages, and for how long.
//
// An idle chunk normally goes back after `idle_ticks`. A chunk that is then committed again shows
// that the program works in bursts. Each such regrowth lets one more idle chunk stay, for twice the
// longest pause seen. Each chunk that stays in vain takes one off that count. So a peak that comes
// only once goes back promptly, beside memory that is kept. A reserved chunk stays without a limit.
//
// All of this state is a hint, which takes no lock and no journal. Whatever a death or a race
// leaves in it, pages only go back sooner or later than they would have.
#pragma once

#include <cstdint>

#include "tensorlease/core/region.hpp"

namespace tensorlease::detail {

/// An unheld storage is freed after this many ticks. Its chunks stay for at least as many more.
inline constexpr std::uint32_t idle_ticks = 8;
/// Regrowth after more ticks than this, which make five minutes, is too rare to keep memory for.
inline constexpr std::uint32_t longest_pause_ticks = 1200;

/// Learns from a chunk that the caller is about to commit, if that chunk went back for being idle.
void learn_from_regrowth(const Region& region, Chunk& chunk) noexcept;

/// Marks the chunks of a range that the caller holds as reserved.
void reserve_chunks(const Region& region, std::uint64_t offset, std::uint64_t size) noexcept;

/// Returns whether /dev/shm is so full that reserved chunks go back.
bool is_backing_nearly_full(const Region& region) noexcept;

/// Ends every reservation, and forgets what regrowth has taught.
void reset_retention(const Region& region) noexcept;

/// Punches out up to `max_chunks` idle chunks that are not worth keeping.
void punch_unwanted_chunks(const Context& context, std::uint64_t max_chunks);

}  // namespace tensorlease::detail
