// SPDX-License-Identifier: Apache-2.0
// The command's judgements, given made-up facts. Above all, that each fault of a storm is counted.
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <sstream>

#include "inspect/doctor.hpp"
#include "inspect/domain_report.hpp"
#include "stress/audit.hpp"
#include "stress/routes.hpp"
#include "stress/watch.hpp"
#include "support/in_domain.hpp"
#include "tensorlease/core/membership.hpp"
#include "topic/log.hpp"

namespace tensorlease::cli {
namespace {

using namespace test;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

struct StormLedger : ::testing::Test {
  std::uint64_t send(std::size_t route) {
    const std::uint64_t id = ledger.open(route);
    ledger.note_sent(id);
    return id;
  }
  Ledger ledger{64};
};

TEST_F(StormLedger, CountsWhatWasSentAndNeverReceivedAsLost) {
  EXPECT_TRUE(ledger.note_received(send(0), 0));
  ledger.open(0);                                        // its sender died in the send
  EXPECT_TRUE(ledger.note_received(ledger.open(0), 0));  // and this one's just after
  ledger.note_sent(ledger.open(0), false);
  EXPECT_EQ(ledger.settle().lost, 0);
  send(0);
  EXPECT_EQ(ledger.settle().lost, 1);
  EXPECT_EQ(ledger.settle().delivered, 2);
  EXPECT_EQ(ledger.settle().duplicated, 0);
}

TEST_F(StormLedger, AKilledReceiverExcusesOneMessageOfItsOwnRoute) {
  send(0);
  send(0);
  ledger.excuse_one(1);
  EXPECT_EQ(ledger.settle().lost, 2);
  ledger.excuse_one(0);
  EXPECT_EQ(ledger.settle().lost, 1);
  EXPECT_EQ(ledger.settle().died_with_receiver, 1);
  EXPECT_EQ(ledger.settle().killed_taking, 2);
}

TEST_F(StormLedger, AKilledRedeemerExcusesOnlyItsOwnTicket) {
  const std::uint64_t redeemed = send(3);
  const std::uint64_t missing = send(3);
  EXPECT_TRUE(ledger.note_received(redeemed, 3));
  ledger.excuse(redeemed);
  EXPECT_EQ(ledger.settle().lost, 1);
  ledger.excuse(missing);
  EXPECT_EQ(ledger.settle().lost, 0);
}

TEST_F(StormLedger, CountsASecondDeliveryAndARefusedOneAsDuplicated) {
  const std::uint64_t id = send(0);
  EXPECT_TRUE(ledger.note_received(id, 0) && ledger.note_received(id, 0));
  EXPECT_EQ(ledger.settle().duplicated, 1);
  const std::uint64_t refused = ledger.open(0);
  ledger.note_sent(refused, false);
  EXPECT_TRUE(ledger.note_received(refused, 0));
  EXPECT_EQ(ledger.settle().duplicated, 2);
}

TEST_F(StormLedger, KnowsNoIdThatWasNotSentOnThatRoute) {
  EXPECT_FALSE(ledger.note_received(0, 0));
  EXPECT_FALSE(ledger.note_received(send(1), 0));
}

TEST(StormOrder, NoticesAGapARepeatAndASendersMessagesSwapped) {
  const Shared<Agreement> successors;
  Sequence witness(2, successors.data());
  EXPECT_TRUE(witness.add(0, 0) && witness.add(1, 5) && witness.add(0, 3) && witness.add(1, 7));
  Sequence late(2, successors.data());
  EXPECT_TRUE(late.add(1, 5) && late.add(0, 3));
  Sequence gap(2, successors.data());
  EXPECT_TRUE(gap.add(0, 0));
  EXPECT_FALSE(gap.add(0, 3));

  Sequence latest(2, nullptr);
  EXPECT_TRUE(latest.add(0, 0) && latest.add(1, 7));
  EXPECT_FALSE(latest.add(1, 7));
  EXPECT_FALSE(latest.add(1, 5));
  EXPECT_FALSE(latest.add(2, 9));
}

struct StormRoute : InSmallDomain {
  void send(Route& route) {
    Cargo cargo;
    cargo.emplace_back(domain, 100, actor.random.next(), board.corrupt);
    EXPECT_TRUE(route.send(actor, cargo));
  }
  void read(Route& route) {
    for (int tries = 0; tries < 16; ++tries) route.receive(actor);
  }

  Storm storm{StressOptions{}};
  Board& board = storm.board.front();
  Lane lane{};
  Actor actor{StressOptions::max_workers, lane, Random(1), Timeout{0}, 0};
};

TEST_F(StormRoute, CountsATopicsRepeatedAndUnreadMessages) {
  const auto route = open_topic_route(storm, domain, 0, TopicPolicy::wait);
  const Topic topic = domain.topic("waiting");
  const Subscription intruder = topic.subscribe();
  send(*route);
  route->maintain();
  send(*route);
  route->maintain();
  EXPECT_EQ(storm.ledger.settle().lost, 1);
  EXPECT_EQ(board.disordered, 0);

  EXPECT_TRUE(intruder.try_receive());
  topic.send(intruder.try_receive().value());
  route->maintain();
  EXPECT_EQ(board.disordered, 1);
  EXPECT_EQ(storm.ledger.settle().duplicated, 1);
}

TEST_F(StormRoute, DoesNotWaitForEverToEmptyAWedgedTopic) {
  const auto route = open_topic_route(storm, domain, 0, TopicPolicy::latest);
  send(*route);
  const Inspector inspector(domain);
  const detail::Log only_topic(inspector.region(), 1);
  ASSERT_TRUE(only_topic.try_lock(inspector.self()));
  route->let_go();
  EXPECT_ERROR(domain.check_no_leaks(0s), LeakError, "topic \"latest\"");
  only_topic.unlock();
  route->let_go();
  EXPECT_NO_THROW(domain.check_no_leaks(0s));
}

TEST_F(StormRoute, CountsATornEntryAVersionThatWentBackAndAnEntryThatVanished) {
  const auto route = open_catalog_route(storm, domain, 0);
  const Catalog catalog = domain.catalog();
  send(*route);
  Message torn = catalog.get("entry-0").value().message;
  send(*route);
  read(*route);
  EXPECT_EQ(board.catalog_reads, 1);
  EXPECT_EQ(board.corrupt + board.disordered + board.vanished, 0);

  torn.set_payload(std::string(catalog.get("entry-0").value().message.payload()));
  catalog.publish("entry-0", torn);
  read(*route);
  EXPECT_GT(board.corrupt, 0);

  board.versions[0] = 100;
  send(*route);
  EXPECT_EQ(board.disordered, 1);

  catalog.remove("entry-0");
  read(*route);
  EXPECT_GT(board.vanished, 0);
}

TEST(StormStamp, NoticesEveryChangedByteAndAnotherKeyOrSize) {
  std::vector<std::byte> bytes(21);
  stamp(bytes, 5);
  EXPECT_TRUE(has_stamp(bytes, 5));
  EXPECT_FALSE(has_stamp(bytes, 6));
  EXPECT_FALSE(has_stamp(std::span(bytes).first(16), 5));
  for (std::byte& byte : bytes) {
    byte ^= std::byte{1};
    EXPECT_FALSE(has_stamp(bytes, 5));
    byte ^= std::byte{1};
  }
}

using StormAudit = InSmallDomain;

TEST_F(StormAudit, ChecksATensorOnArrivalAndAgainAtItsRelease) {
  Counter corrupt = 0;
  Cargo cargo;
  cargo.emplace_back(domain, 100, 7, corrupt);
  Message message = pack(42, cargo, 30);
  EXPECT_EQ(id_of(message), 42);
  unpack(message, corrupt);
  EXPECT_EQ(corrupt, 0);

  cargo[0].tensor().data<std::uint8_t>()[99] ^= 1;
  const Cargo arrived = unpack(message, corrupt);
  EXPECT_EQ(corrupt, 1);
  cargo.clear();
  EXPECT_EQ(corrupt, 2);

  EXPECT_EQ(id_of(Message({}, std::string(message.payload()))), std::nullopt);
  message.set_payload(std::string(message.payload()) + "x");
  EXPECT_EQ(id_of(message), std::nullopt);
}

TEST_F(StormAudit, CountsHeldUnfreedAndUnpunchedBytesAsLeaked) {
  const Inspector inspector(domain);
  std::string ticket = domain.ticket(filled(domain, mib, 1));
  EXPECT_EQ(inspector.leaked_bytes(), chunk);
  static_cast<void>(redeem(ticket));
  EXPECT_EQ(inspector.leaked_bytes(), 0);

  static_cast<void>(domain.queue("in the heap, though nobody holds it"));
  EXPECT_GT(inspector.leaked_bytes(), 0);
  domain.remove_queue("in the heap, though nobody holds it");
  EXPECT_EQ(inspector.leaked_bytes(), 0);

  inspector.region().heap[3 * chunk] = std::byte{1};
  EXPECT_GT(inspector.leaked_bytes(), 0);
}

TEST_F(StormAudit, ARecoveryLastsUntilSomeoneElseReapsTheMember) {
  const Inspector inspector(domain);
  Child holder = start_holder(domain);
  EXPECT_EQ(inspector.live_members(), 2);
  const Grave grave{member_with_id(inspector.region(), 1), detail::Clock::now() - 70ms};

  Recoveries never;
  never.add(grave);
  EXPECT_EQ(never.poll(inspector.region(), 1h), 0);
  EXPECT_TRUE(never.is_waiting());
  EXPECT_EQ(never.poll(inspector.region(), 1ms), 1);

  Recoveries recoveries;
  recoveries.add(grave);
  holder.kill();
  EXPECT_EQ(inspector.live_members(), 1);
  EXPECT_TRUE(eventually(
      [&] { return recoveries.poll(inspector.region(), 1h) == 0 && !recoveries.is_waiting(); }));
  EXPECT_GE(recoveries.longest(), 70);
  EXPECT_EQ(recoveries.median(), recoveries.longest());
}

TEST(StormWatchdog, BarksOnceWhenACountStandsStill) {
  Watchdog watchdog;
  for (std::uint64_t count = 1; count < 5; ++count) EXPECT_FALSE(watchdog.barks(count, 2s, 3s));
  EXPECT_FALSE(watchdog.barks(4, 2s, 3s));
  EXPECT_TRUE(watchdog.barks(4, 2s, 3s));
  EXPECT_FALSE(watchdog.barks(4, 2s, 3s));
}

TEST(StormResources, GrowthOfEachKindIsFound) {
  Resources early{.registry_bytes = mib};
  early.add_process(getpid());
  EXPECT_THAT(find_growth(early, early), IsEmpty());

  std::vector<Descriptor> descriptors;
  std::vector<std::unique_ptr<Shared<char>>> mappings;
  for (int i = 0; i < 32; ++i) {
    descriptors.emplace_back(dup(STDERR_FILENO));
    mappings.push_back(std::make_unique<Shared<char>>());
  }
  const std::string resident(64 * mib, 'x');
  Resources end{.registry_bytes = 2 * mib};
  end.add_process(getpid());
  EXPECT_THAT(find_growth(early, end), ElementsAre(HasSubstr("descriptors"), HasSubstr("mappings"),
                                                   HasSubstr("resident"), HasSubstr("registry")));
}

TEST(DomainReport, FindsOnlyThisUsersListeningSockets) {
  std::istringstream table(
      "Num       RefCount Protocol Flags    Type St Inode Path\n"
      "00000000aa: 00000002 00000000 00010000 0001 01   101 @tensorlease/7/with space\n"
      "00000000ab: 00000003 00000000 00000000 0001 03   102 @tensorlease/7/a connection\n"
      "00000000ac: 00000002 00000000 00010000 0001 01 10003 @tensorlease/7/two\nlines\n"
      "00000000ad: 00000002 00000000 00010000 0001 01 10004 @tensorlease/70/another\nuser's\n"
      "00000000ae: 00000002 00000000 00010000 0001 01 10005 @tensorlease/7//a/path\n"
      "00000000af: 00000002 00000000 00010000 0001 01 10006\n");
  EXPECT_THAT(find_domains(table, "tensorlease/7/"), ElementsAre("two\nlines", "with space"));
}

TEST(DomainReport, NamesTheBottleneck) {
  const auto measure = [](std::uint64_t capacity, std::uint64_t first, std::uint64_t last,
                          std::uint64_t taken, bool closed = false) {
    const std::array samples{QueueStats{"q", capacity, first, first, 0, false, {}},
                             QueueStats{"q", capacity, last, taken + last, taken, closed, {}}};
    return measure_throughput(samples, 2);
  };
  EXPECT_EQ(measure(8, 0, 1, 100).bottleneck.key, "senders");
  EXPECT_EQ(measure(8, 8, 7, 100).bottleneck.key, "receivers");
  EXPECT_EQ(measure(8, 4, 4, 100).bottleneck.key, "neither");
  EXPECT_EQ(measure(8, 1, 1, 0).bottleneck.key, "receivers");
  EXPECT_EQ(measure(8, 0, 0, 0).bottleneck.key, "idle");
  EXPECT_EQ(measure(8, 3, 0, 3, true).bottleneck.key, "ended");
  EXPECT_EQ(measure(Queue::unbounded, 50, 10, 100).bottleneck.key, "senders");
  const Throughput filling = measure(Queue::unbounded, 10, 50, 100);
  EXPECT_EQ(filling.bottleneck.key, "receivers");
  EXPECT_EQ(filling.sent, 70);
  EXPECT_EQ(filling.received, 50);
}

TEST(DomainReport, NamesTheBottleneckOfATopic) {
  const auto measure = [](TopicPolicy policy, std::uint64_t depth, std::size_t subscribers,
                          bool closed = false) {
    const TopicStats first{"t", policy, 8, depth, 10, false};
    TopicStats last{"t", policy, 8, depth, 110, closed};
    last.subscribers.resize(subscribers);
    return measure_throughput(std::array{first, last}, 2);
  };
  EXPECT_EQ(measure(TopicPolicy::wait, 8, 2).bottleneck.key, "receivers");
  EXPECT_EQ(measure(TopicPolicy::wait, 0, 2).bottleneck.key, "senders");
  EXPECT_EQ(measure(TopicPolicy::wait, 0, 0).bottleneck.key, "unheard");
  EXPECT_EQ(measure(TopicPolicy::wait, 0, 0, true).bottleneck.key, "ended");
  EXPECT_EQ(measure(TopicPolicy::latest, 1, 2).bottleneck.key, "neither");
  EXPECT_EQ(measure(TopicPolicy::latest, 1, 2, true).bottleneck.key, "ended");
  EXPECT_EQ(measure(TopicPolicy::latest, 1, 2).sent, 50);
}

TEST(Doctor, HasARemedyForEachProblem) {
  const auto problems = [](const detail::MachineLimits& limits, const DomainOptions& options) {
    std::vector<std::string> found;
    for (const CheckResult& result : check_limits(limits, options)) {
      EXPECT_EQ(result.remedy.empty(), result.level == CheckResult::Level::ok) << result.check;
      if (!result.remedy.empty()) found.push_back(detail::cat(result.status(), " ", result.check));
    }
    return found;
  };
  detail::MachineLimits container{8 * gib, 64 * mib, 64 * mib, {}, {}, {}};
  EXPECT_THAT(problems(container, {}), IsEmpty());
  EXPECT_THAT(problems(container, {.backing = Backing::shm}), ElementsAre("warning /dev/shm"));
  container.cgroup_memory = 256 * mib;
  EXPECT_THAT(problems(container, {.capacity = gib}),
              ElementsAre("warning cgroup memory", "warning backing"));
  EXPECT_THAT(problems({8 * gib, {}, 0, {}, kib, 512 * mib}, {.backing = Backing::shm}),
              ElementsAre("failure /dev/shm", "warning file size", "warning address space",
                          "failure backing"));
}

using LeakCheck = InSmallDomain;

TEST_F(LeakCheck, SaysWhoHoldsWhat) {
  const Queue queue = domain.queue("batches");
  const Scope scope = domain.scope("epoch");
  const Topic topic = domain.topic("news", {.policy = TopicPolicy::latest});
  EXPECT_NO_THROW(domain.check_no_leaks(0s));

  const Child holder = start_holder(domain);
  put(queue, {{"x", filled(domain, 100, 1)}});
  topic.send({{"x", filled(domain, 200, 1)}});
  domain.catalog().publish("model", {{"x", filled(domain, 300, 1)}});
  const std::string ticket = domain.ticket(filled(domain, 0, 1), scope);
  EXPECT_TRUE(lasts(50ms, [&] {
    EXPECT_ERROR(domain.check_no_leaks(50ms), LeakError, domain.name(),
                 "pid " + std::to_string(holder.pid()), "10.0 MiB", "queue \"batches\" holds 100 B",
                 "topic \"news\" holds 200 B", "catalog entry \"model\" holds 300 B",
                 "scope \"epoch\"");
  }));
}

TEST_F(LeakCheck, WaitsForHoldersToLetGo) {
  Child holder = start_holder(domain);
  holder.post("leave");
  EXPECT_NO_THROW(domain.check_no_leaks(patience));
  holder.join();
}

}  // namespace
}  // namespace tensorlease::cli
