// SPDX-License-Identifier: Apache-2.0
// Tests the catalog's calls, its versions, and the lifetime of its entries.
#include <future>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using Names = std::vector<std::string>;

struct TheCatalog : InSmallDomain {
  Catalog catalog = domain.catalog();
};

TEST_F(TheCatalog, PublishesListsAndRemoves) {
  const std::string odd("\xff\0\n", 3);
  EXPECT_FALSE(catalog.get("b"));
  EXPECT_EQ(catalog.version("b"), 0U);
  EXPECT_EQ(catalog.publish("b", numbered(domain, 10)), 1U);
  EXPECT_EQ(catalog.publish("b", numbered(domain, 20)), 2U);
  EXPECT_EQ(catalog.publish(odd, {}), 1U);
  EXPECT_EQ(catalog.publish("a", {}), 1U);
  EXPECT_EQ(domain.catalog().names(), (Names{"a", "b", odd}));

  EXPECT_EQ(catalog.get("b").value().version, 2U);
  EXPECT_EQ(number_of(catalog.get("b").value().message), 20);
  const EntryStats stats = domain.stats().catalog.at(0);
  EXPECT_EQ(std::tie(stats.name, stats.version, stats.held), std::tuple("b", 2U, Usage{1, 8}));
  EXPECT_ERROR(domain.check_no_leaks(0s), LeakError, "catalog entry \"b\" holds 8 B");

  EXPECT_TRUE(domain.catalog().remove("b"));
  EXPECT_FALSE(catalog.remove("b"));
  EXPECT_FALSE(catalog.remove("never"));
  EXPECT_FALSE(catalog.get("b"));
  EXPECT_EQ(catalog.names(), (Names{"a", odd}));
  EXPECT_EQ(domain.stats().catalog.size(), 2U);
  domain.check_no_leaks(0s);
}

TEST_F(TheCatalog, OutlivesAKilledPublisher) {
  const auto publish = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    joined.catalog().publish("weights", {{"t", filled(joined, most, 7)}});
    parent.post_and_linger();
  };
  auto publisher = Child::exec(publish, {domain.name()});
  publisher.await();
  publisher.kill();
  scribble(domain);
  const auto read = [](Parent& parent) {
    const auto entry = Domain::join(parent.arg(0)).catalog().get("weights");
    EXPECT_TRUE(is_filled(entry.value().message.at("t"), 7));
  };
  Child::exec(read, {domain.name()}).join();
}

TEST_F(TheCatalog, LetsAReaderKeepItsVersion) {
  catalog.publish("w", {{"t", filled(domain, most, 7)}});
  auto kept = catalog.get("w");
  catalog.publish("w", {});
  catalog.remove("w");
  scribble(domain);
  EXPECT_TRUE(is_filled(kept.value().message.at("t"), 7));
  kept.reset();
  EXPECT_TRUE(fits(domain, most));
}

TEST_F(TheCatalog, WaitsForANewerVersionEvenAcrossARemoval) {
  const auto await = [this](std::uint64_t newer_than) {
    return std::async(std::launch::async,
                      [=, this] { return domain.catalog().wait("w", newer_than, wait_limit); });
  };
  auto first = await(0);
  EXPECT_TRUE(lasts(50ms, [&] { EXPECT_FALSE(catalog.wait("w", 0, 50ms)); }));
  EXPECT_EQ(catalog.names(), Names{});
  catalog.publish("w", numbered(domain, 1));
  EXPECT_EQ(first.get().value().version, 1U);
  EXPECT_FALSE(catalog.wait("w", 1, 0s));

  auto second = await(1);
  catalog.remove("w");
  catalog.publish("w", numbered(domain, 2));
  EXPECT_EQ(number_of(second.get().value().message), 2);
}

TEST_F(TheCatalog, NeverRepeatsAVersionNorRunsOutOfNames) {
  // A small domain has no room for this many entries at once.
  for (std::uint64_t round = 1; round <= 3000; ++round) {
    ASSERT_EQ(domain.catalog().publish("w", {}), round);
    ASSERT_TRUE(domain.catalog().remove("w"));
    ASSERT_FALSE(catalog.wait(std::to_string(round), 0, 0s));
  }
}

TEST_F(TheCatalog, FreesARemovedNameWhoeverRemembersIt) {
  int count = 0;
  EXPECT_TRUE(throws<LimitError>([&] {
    for (; count < 100'000; ++count) catalog.publish(std::to_string(count), {});
  }));
  const Catalog other = domain.catalog();
  for (const char* name : {"0", "1", "2", "3"}) ASSERT_TRUE(catalog.get(name) && other.get(name));
  auto stopped = Child::fork([this](Parent& parent) {
    EXPECT_TRUE(catalog.get("0"));
    parent.post_and_linger();
  });
  stopped.await();
  stopped.stop();

  ASSERT_TRUE(catalog.remove("0"));
  const Queue queue = domain.queue("queue");
  ASSERT_TRUE(other.remove("1"));
  const Topic topic = domain.topic("topic");
  ASSERT_TRUE(domain.catalog().remove("2"));
  const Scope scope = domain.scope("scope");
  Child::fork([this](Parent&) { EXPECT_TRUE(catalog.remove("3")); }).join();
  other.publish("entry", numbered(domain, 7));
  EXPECT_ERROR(domain.queue("one too many"), LimitError);

  // The records and the slots that the handles remember have been reused by other objects.
  put(queue, {});
  for (const char* name : {"0", "1", "2", "3"}) {
    EXPECT_FALSE(catalog.get(name)) << name;
    EXPECT_EQ(catalog.version(name), 0U) << name;
    EXPECT_FALSE(other.remove(name)) << name;
  }
  EXPECT_TRUE(catalog.get("entry"));
}

TEST_F(TheCatalog, FollowsANameThatAnotherHandleRemovedAndPublishedAgain) {
  catalog.publish("w", numbered(domain, 1));
  const Catalog other = domain.catalog();
  other.remove("w");
  other.publish("squatter", numbered(domain, 2));
  const std::uint64_t version = other.publish("w", numbered(domain, 3));
  EXPECT_EQ(catalog.version("w"), version);
  EXPECT_EQ(catalog.publish("w", numbered(domain, 4)), version + 1);
  EXPECT_EQ(other.version("w"), version + 1);
}

TEST_F(TheCatalog, ReplacesWholeWhileOthersRead) {
  constexpr std::uint64_t versions = 2000;
  const auto publish = [&](Parent& /*parent*/) {
    for (std::uint64_t round = 0; round < versions / 2; ++round) {
      const auto mark = static_cast<std::uint8_t>(round);
      Message message({}, std::string(1, static_cast<char>(mark)));
      // Some of the messages fit in a cell, and some do not.
      while (message.size() <= round % 20) {
        message.add(std::to_string(message.size()), filled(domain, 100, mark));
      }
      catalog.publish("w", message);
    }
  };
  const auto read = [&](Parent& /*parent*/) {
    for (std::uint64_t seen = 0; seen < versions;) {
      const Catalog::Entry entry =
          (seen == 0 ? catalog.wait("w", 0, wait_limit) : catalog.get("w")).value();
      ASSERT_GE(entry.version, std::exchange(seen, entry.version));
      for (const auto& [name, tensor] : entry.message) {
        ASSERT_TRUE(is_filled(tensor, static_cast<std::uint8_t>(entry.message.payload().at(0))));
      }
    }
  };
  std::array children{Child::fork(read), Child::fork(read), Child::fork(publish),
                      Child::fork(publish)};
  for (Child& child : children) child.join();
  EXPECT_EQ(catalog.version("w"), versions);
  catalog.remove("w");
  domain.check_no_leaks(wait_limit);
}

TEST_F(TheCatalog, KeepsTheOldEntryWhenAPublishFails) {
  catalog.publish("w", numbered(domain, 1));
  const Domain other = Domain::open(unique_name());
  EXPECT_ERROR(catalog.publish("w", numbered(other, 2)), InvalidArgument,
               "cannot publish catalog entry \"w\"", "another domain");
  EXPECT_ERROR(catalog.publish("w", {{}, std::string(small_capacity, 'x')}), OutOfMemory,
               "catalog entry \"w\" holds");
  EXPECT_ERROR(catalog.publish("", {}), InvalidArgument, "1 to 200");
  EXPECT_ERROR(catalog.get(std::string(201, 'n')), InvalidArgument, "201 bytes");
  EXPECT_EQ(catalog.version("w"), 1U);
  EXPECT_EQ(number_of(catalog.get("w").value().message), 1);
}

}  // namespace
}  // namespace tensorlease::test
