// SPDX-License-Identifier: Apache-2.0
// Tests the table of channel kinds, and the encoding of statistics for the control socket.
#include <gmock/gmock.h>

#include <set>

#include "stats/encoded_stats.hpp"
#include "support/in_domain.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"
#include "tensorlease/ipc/stats_fields.hpp"

namespace tensorlease::test {
namespace {

using namespace detail;

// Gives every field a value other than its default, and every vector two items.
template <typename Value>
void fill_fields(Value& value, int& counter) {
  if constexpr (StatsStruct<Value>) {
    for_each_field(value, [&](const char*, auto& field) { fill_fields(field, counter); });
  } else if constexpr (std::is_same_v<Value, std::string>) {
    value = "\xff" + std::to_string(++counter);
  } else if constexpr (std::is_scalar_v<Value>) {
    value = static_cast<Value>(std::is_enum_v<Value> ? 1 : -++counter);
  } else {
    value.resize(2);
    for (auto& item : value) fill_fields(item, counter);
  }
}

Stats filled_stats() {
  Stats stats;
  int counter = 0;
  fill_fields(stats, counter);
  return stats;
}

TEST(EncodedStats, CarryEveryField) {
  const Stats stats = filled_stats();
  const proto::EncodedStats encoded = encode_stats(stats);
  const Stats decoded = decode_stats(encoded);
  EXPECT_EQ(encode_stats(decoded).SerializeAsString(), encoded.SerializeAsString());
  EXPECT_EQ(decoded.backing, Backing::memfd);
  EXPECT_EQ(decoded.topics.at(1).subscribers.at(1).pid, stats.topics[1].subscribers[1].pid);
  EXPECT_EQ(decoded.scopes.at(1).name, stats.scopes[1].name);
}

TEST(EncodedStats, AreRefusedUnlessTheyFitExactly) {
  const auto expect_refusal = [](auto damage) {
    proto::EncodedStats encoded = encode_stats(filled_stats());
    damage(encoded);
    EXPECT_ERROR(decode_stats(encoded), DomainError, "malformed");
  };
  expect_refusal([](auto& encoded) { encoded.Clear(); });
  expect_refusal([](auto& encoded) { encoded.add_numbers(0); });
  expect_refusal([](auto& encoded) { encoded.add_strings(""); });
  expect_refusal([](auto& encoded) { encoded.mutable_numbers()->RemoveLast(); });
  expect_refusal([](auto& encoded) { encoded.mutable_strings()->RemoveLast(); });
  // This number is too large for `backing`.
  expect_refusal([](auto& encoded) { encoded.set_numbers(0, 256); });

  // The last number of empty statistics is the length of a vector.
  proto::EncodedStats endless = encode_stats({});
  endless.set_numbers(endless.numbers_size() - 1, UINT64_MAX);
  EXPECT_ERROR(decode_stats(endless), DomainError, "malformed");
}

TEST(ChannelKinds, HaveNumbersOfTheirOwn) {
  std::set ids{ObjectKind::unused, ObjectKind::scope, loader_record_kind};
  for_each_channel_kind(
      [&](const auto& kind) { EXPECT_TRUE(ids.insert(kind.id).second) << kind.noun; });
}

}  // namespace
}  // namespace tensorlease::test
