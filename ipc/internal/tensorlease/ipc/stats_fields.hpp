// SPDX-License-Identifier: Apache-2.0
// The one list of the fields of each struct in tensorlease/stats.hpp, and of `LoaderStats`.
//
// The encoding on the control socket, the command's JSON and tables, and the conversion to Python
// all follow from these lists. A field is an integer, a bool, a string, an enum that has an
// `enum_name`, one of these structs, or a vector of them. The control socket carries the values
// without their names, so a change to a list after a release needs a new `layout_version`.
#pragma once

#include <boost/preprocessor/seq/for_each.hpp>
#include <boost/preprocessor/stringize.hpp>
#include <boost/preprocessor/variadic/to_seq.hpp>

#include <type_traits>

#include "tensorlease/ipc/loader_stats.hpp"
#include "tensorlease/stats.hpp"

namespace tensorlease::detail {

// Defines `struct_name(stats)` and `for_each_field(stats, visit)` for a struct. The latter calls
// `visit(name, value)` for each field, in the order listed, which is the order in the JSON. The
// structured binding makes a list that leaves out a field fail to compile.
#define TENSORLEASE_FIELDS(Struct, ...)                                                    \
  constexpr const char* struct_name(const Struct&) noexcept { return #Struct; }            \
  template <typename Self, typename Visit>                                                 \
  std::enable_if_t<std::is_same_v<const Self, const Struct>> for_each_field(Self& stats,   \
                                                                            Visit visit) { \
    [[maybe_unused]] const auto& [__VA_ARGS__] = stats;                                    \
    BOOST_PP_SEQ_FOR_EACH(TENSORLEASE_VISIT, stats, BOOST_PP_VARIADIC_TO_SEQ(__VA_ARGS__)) \
  }
#define TENSORLEASE_VISIT(unused, stats, field) visit(BOOST_PP_STRINGIZE(field), (stats).field);

TENSORLEASE_FIELDS(Usage, storages, bytes)
TENSORLEASE_FIELDS(MemberStats, id, pid, command, held, limbo, device_held, device_limbo,
                   device_mapped)
TENSORLEASE_FIELDS(QueueStats, name, capacity, depth, sent, received, closed, held, device_held,
                   taken, failed)
TENSORLEASE_FIELDS(SubscriberStats, pid, unread)
TENSORLEASE_FIELDS(TopicStats, name, policy, capacity, depth, sent, closed, held, device_held,
                   subscribers)
TENSORLEASE_FIELDS(EntryStats, name, version, held, device_held)
TENSORLEASE_FIELDS(CacheStats, name, policy, capacity, bytes, entries, hits, misses, evictions,
                   rejections, held, device_held)
TENSORLEASE_FIELDS(ScopeStats, name, tickets, held, device_held)
TENSORLEASE_FIELDS(Stats, name, backing, capacity, committed_bytes, registry_bytes, held, limbo,
                   device_held, device_limbo, device_mapped, members, queues, topics, catalog,
                   scopes, caches)
TENSORLEASE_FIELDS(LoaderStats, id, dataset, pid, workers, batches, dataset_time, collation_time,
                   wait_time, trainer_time, start_time, bytes_copied, slowest_time, slowest_index,
                   slowest_key)

#undef TENSORLEASE_VISIT
#undef TENSORLEASE_FIELDS

/// Whether a type is one of the structs above.
template <typename Value>
concept StatsStruct = requires(const Value& value) {
  struct_name(value);
};

/// A count with this value, such as an unbounded queue's capacity, is null in JSON and None in
/// Python.
inline constexpr std::uint64_t no_limit = UINT64_MAX;

// These return the word for a value in JSON, in Python and in messages.
constexpr const char* enum_name(Backing backing) noexcept {
  return backing == Backing::shm ? "shm" : "memfd";
}
constexpr const char* enum_name(TopicPolicy policy) noexcept {
  return policy == TopicPolicy::wait ? "wait" : "latest";
}
constexpr const char* enum_name(CachePolicy policy) noexcept {
  return policy == CachePolicy::lru ? "lru" : "keep";
}

}  // namespace tensorlease::detail
