// SPDX-License-Identifier: Apache-2.0
// The table of the kinds of channel.
//
// A channel is a named object that carries or keeps messages. Each kind has a folder in ipc/src,
// which defines its `ChannelKind`. Repair after a death, the statistics, the error messages that
// name holders, and the command's tables all find the kinds here.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tensorlease/core/transaction.hpp"
#include "tensorlease/stats.hpp"

namespace tensorlease::detail {

/// What the rest of the library knows about one kind of channel. `ChannelStats` is the kind's
/// public statistics, which must have the fields `name`, `held` and `device_held`.
template <typename ChannelStats>
struct ChannelKind {
  /// The kind's number in shared memory. No other kind may have the same number.
  ObjectKind id;
  /// The word for such a channel in messages and tables, such as "queue".
  const char* noun;
  /// The field of `Stats` that lists such channels.
  std::vector<ChannelStats> Stats::*list;
  /// Finishes or undoes what dead members left half done in a channel. The transaction has the
  /// cold lock, so the channel cannot end meanwhile.
  void (*repair)(Transaction& transaction, std::uint32_t object_id);
  /// Returns a channel's statistics without those three fields, or nothing to leave the channel
  /// out. The caller holds no lock, so the channel may end meanwhile and its memory may be reused.
  std::optional<ChannelStats> (*read_stats)(const Region& region, std::uint32_t object_id);
};

// The kinds are numbered in this order, from 2. tests/ipc/stats/stats_test.cpp checks the numbers.
extern const ChannelKind<QueueStats> queue_kind;
extern const ChannelKind<TopicStats> topic_kind;
extern const ChannelKind<EntryStats> catalog_entry_kind;
extern const ChannelKind<CacheStats> cache_kind;

/// The record of a data loader is a named object too, but no channel. See loader_record.hpp.
inline constexpr ObjectKind loader_record_kind{64};

/// Calls `visit` with each `ChannelKind`, in the order in which the command shows them.
template <typename Visit>
void for_each_channel_kind(Visit visit) {
  visit(queue_kind);
  visit(topic_kind);
  visit(catalog_entry_kind);
  visit(cache_kind);
}

/// What the limit on named objects counts, in the words of its error message.
inline constexpr const char* object_kind_names =
    "queues, topics, catalog entries, caches and scopes";

/// Throws `InvalidArgument` if the option `temporary` differs from what an existing channel has.
void check_same_lifetime(std::optional<bool> wanted, bool temporary);

/// Calls `repair` for every channel of the domain.
void repair_channels(const Context& context);

}  // namespace tensorlease::detail
