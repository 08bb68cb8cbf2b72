// SPDX-License-Identifier: Apache-2.0
// Tests the command's parts on made-up inputs, and above all that a storm counts each failure.
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <sstream>

#include "inspect/doctor.hpp"
#include "inspect/domain_report.hpp"
#include "stress/audit.hpp"
#include "stress/cache_route.hpp"
#include "stress/catalog_route.hpp"
#include "stress/growing_cache_route.hpp"
#include "stress/monitors.hpp"
#include "stress/topic_route.hpp"
#include "support/in_domain.hpp"
#include "tensorlease/core/membership.hpp"
#include "topic/log.hpp"

namespace tensorlease::cli {
namespace {

using namespace test;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

struct StormDeliveries : ::testing::Test {
  std::uint64_t send(std::size_t route) {
    const std::uint64_t id = deliveries.begin_send(route);
    deliveries.note_sent(id);
    return id;
  }
  DeliveryTable deliveries{64};
};

TEST_F(StormDeliveries, CountsWhatWasSentAndNeverReceivedAsLost) {
  EXPECT_TRUE(deliveries.note_received(send(0), 0));
  deliveries.begin_send(0);  // This sender died in the send.
  // This sender died just after the send.
  EXPECT_TRUE(deliveries.note_received(deliveries.begin_send(0), 0));
  deliveries.note_sent(deliveries.begin_send(0), false);
  EXPECT_EQ(deliveries.totals().lost, 0);
  send(0);
  EXPECT_EQ(deliveries.totals().lost, 1);
  EXPECT_EQ(deliveries.totals().delivered, 2);
  EXPECT_EQ(deliveries.totals().duplicated, 0);
}

TEST_F(StormDeliveries, AKilledReceiverMayLoseOneMessageOfItsOwnRoute) {
  send(0);
  send(0);
  deliveries.allow_one_loss(1);
  EXPECT_EQ(deliveries.totals().lost, 2);
  deliveries.allow_one_loss(0);
  EXPECT_EQ(deliveries.totals().lost, 1);
  EXPECT_EQ(deliveries.totals().died_with_receiver, 1);
  EXPECT_EQ(deliveries.totals().killed_taking, 2);
}

TEST_F(StormDeliveries, AKilledRedeemerMayLoseOnlyItsOwnTicket) {
  const std::uint64_t redeemed = send(3);
  const std::uint64_t missing = send(3);
  EXPECT_TRUE(deliveries.note_received(redeemed, 3));
  deliveries.allow_loss_of(redeemed);
  EXPECT_EQ(deliveries.totals().lost, 1);
  deliveries.allow_loss_of(missing);
  EXPECT_EQ(deliveries.totals().lost, 0);
}

TEST_F(StormDeliveries, CountsASecondDeliveryAndARefusedOneAsDuplicated) {
  const std::uint64_t id = send(0);
  EXPECT_TRUE(deliveries.note_received(id, 0) && deliveries.note_received(id, 0));
  EXPECT_EQ(deliveries.totals().duplicated, 1);
  const std::uint64_t refused = deliveries.begin_send(0);
  deliveries.note_sent(refused, false);
  EXPECT_TRUE(deliveries.note_received(refused, 0));
  EXPECT_EQ(deliveries.totals().duplicated, 2);
}

TEST_F(StormDeliveries, KnowsNoIdThatWasNotSentOnThatRoute) {
  EXPECT_FALSE(deliveries.note_received(0, 0));
  EXPECT_FALSE(deliveries.note_received(send(1), 0));
}

TEST(StormOrder, NoticesAGapARepeatAndASendersMessagesSwapped) {
  const SharedArray<ConsistencyTable> successors;
  OrderChecker complete(2, successors.data());
  EXPECT_TRUE(complete.add(0, 0) && complete.add(1, 5) && complete.add(0, 3) && complete.add(1, 7));
  OrderChecker late(2, successors.data());
  EXPECT_TRUE(late.add(1, 5) && late.add(0, 3));
  OrderChecker gap(2, successors.data());
  EXPECT_TRUE(gap.add(0, 0));
  EXPECT_FALSE(gap.add(0, 3));

  OrderChecker latest(2, nullptr);
  EXPECT_TRUE(latest.add(0, 0) && latest.add(1, 7));
  EXPECT_FALSE(latest.add(1, 7));
  EXPECT_FALSE(latest.add(1, 5));
  EXPECT_FALSE(latest.add(2, 9));
}

struct StormRoute : InSmallDomain {
  void send(Route& route) {
    CheckedTensors tensors;
    tensors.emplace_back(domain, 100, user.random.next(), shared.corrupt);
    EXPECT_TRUE(route.send(user, tensors));
  }
  void read(Route& route) {
    for (int tries = 0; tries < 16; ++tries) route.receive(user);
  }

  Storm storm{StressOptions{}};
  SharedState& shared = storm.shared.front();
  ThreadState thread{};
  RouteUser user{StressOptions::max_workers, thread, Random(1), Timeout{0}, 0};
};

TEST_F(StormRoute, CountsATopicsRepeatedAndUnreadMessages) {
  TopicRoute route({storm, domain, 0}, "waiting", TopicPolicy::wait);
  const Topic topic = domain.topic("waiting");
  const Subscription outsider = topic.subscribe();
  send(route);
  route.maintain();
  send(route);
  route.maintain();
  EXPECT_EQ(storm.deliveries.totals().lost, 1);
  EXPECT_EQ(shared.disordered, 0);

  EXPECT_TRUE(outsider.try_receive());
  topic.send(outsider.try_receive().value());
  route.maintain();
  EXPECT_EQ(shared.disordered, 1);
  EXPECT_EQ(storm.deliveries.totals().duplicated, 1);
}

TEST_F(StormRoute, DoesNotWaitForEverToEmptyAWedgedTopic) {
  TopicRoute route({storm, domain, 0}, "latest", TopicPolicy::latest);
  send(route);
  const DomainAuditor auditor(domain);
  const detail::Log only_topic(auditor.region(), 1);
  ASSERT_TRUE(only_topic.try_lock(auditor.self()));
  route.release_retained();
  EXPECT_ERROR(domain.check_no_leaks(0s), LeakError, "topic \"latest\"");
  only_topic.unlock();
  route.release_retained();
  EXPECT_NO_THROW(domain.check_no_leaks(0s));
}

TEST_F(StormRoute, CountsATornEntryAVersionThatWentBackAndAnEntryThatVanished) {
  CatalogRoute route({storm, domain, 0});
  const Catalog catalog = domain.catalog();
  send(route);
  Message torn = catalog.get("entry-0").value().message;
  send(route);
  read(route);
  EXPECT_EQ(shared.catalog_reads, 1);
  EXPECT_EQ(shared.corrupt + shared.disordered + shared.missing, 0);

  torn.set_payload(std::string(catalog.get("entry-0").value().message.payload()));
  catalog.publish("entry-0", torn);
  read(route);
  EXPECT_GT(shared.corrupt, 0);

  shared.versions[0] = 100;
  send(route);
  EXPECT_EQ(shared.disordered, 1);

  catalog.remove("entry-0");
  read(route);
  EXPECT_GT(shared.missing, 0);
}

// The tests change the cache behind the route's back, as a faulty cache would change itself.
struct StormCache : StormRoute {
  Message put(std::size_t key) {
    CheckedTensors tensors;
    tensors.emplace_back(domain, 10'000, user.random.next(), shared.corrupt);
    while (!route.put(user, key, tensors)) {
    }
    return route.get(user, key).value();
  }
  // The route's function throws now and then.
  void compute(CacheRoute& in, std::size_t key) {
    in.remove(user, key);
    EXPECT_TRUE(eventually([&] { return in.get_or_compute(user, key, true).has_value(); }));
  }
  [[nodiscard]] std::string first_failure() const { return read_text(shared.first_failure); }

  CacheRoute route{{storm, domain, 0}, "evicting", CachePolicy::lru};
  Cache cache = domain.cache("evicting");
};

TEST_F(StormCache, FindsNothingInASoundCache) {
  for (int step = 0; step < 300; ++step) {
    CheckedTensors tensors;
    tensors.emplace_back(domain, 10'000, user.random.next(), shared.corrupt);
    for (int sends = 0; sends < 2; ++sends) route.send(user, tensors);
    route.receive(user);
  }
  route.drain(user);
  EXPECT_EQ(first_failure(), "");
  EXPECT_EQ(shared.corrupt, 0);
  EXPECT_GT(shared.cache_hits, 0);
  EXPECT_GT(shared.cache_evictions, 0);
  EXPECT_NO_THROW(domain.check_no_leaks(0s));
}

TEST_F(StormCache, CountsAnotherKeysValueAndAChangedOne) {
  Message value = put(0);
  cache.put(CacheRoute::key_at(1), value);
  route.get(user, 1);
  EXPECT_EQ(shared.corrupt, 1);
  route.get_or_compute(user, 1, true);
  EXPECT_EQ(shared.corrupt, 2);

  cache.remove(CacheRoute::key_at(1));
  *value.begin()->tensor.data<std::uint8_t>() ^= 1;
  route.drain(user);
  EXPECT_EQ(shared.corrupt, 3);
}

TEST_F(StormCache, CountsAValueThatCameBack) {
  const Message replaced = put(0);
  const Message removed = put(0);
  cache.put(CacheRoute::key_at(0), replaced);
  route.get(user, 0);
  EXPECT_EQ(shared.disordered, 1);

  route.remove(user, 0);
  cache.put(CacheRoute::key_at(0), removed);
  route.get(user, 0);
  EXPECT_EQ(shared.disordered, 2);
}

TEST_F(StormCache, CountsTwoLiveComputersButNotATakeover) {
  const detail::HoldWord other(detail::HoldWord::Kind::member, 5, 1);
  storm.workers[1].member = other;
  shared.caches[0].keys[0].computer = other;
  compute(route, 0);
  EXPECT_EQ(shared.computed_twice, 1);

  storm.workers[1].kill_method = KillMethod::in_window;
  shared.caches[0].keys[0].computer = other;
  compute(route, 0);
  EXPECT_EQ(shared.computed_twice, 1);
  EXPECT_EQ(shared.cache_takeovers, 1);
}

TEST_F(StormCache, CountsAStuckKeyEvenBehindAValue) {
  StressOptions options;
  options.patience = 0.05;
  Storm hasty{options};
  CacheRoute waiting({hasty, domain, 0}, "evicting", CachePolicy::lru);
  Child stuck = Child::fork([&](Parent& parent) {
    cache.get_or_compute(CacheRoute::key_at(0), [&] {
      parent.post_and_linger();
      return Message();
    });
  });
  stuck.await();
  EXPECT_FALSE(waiting.get_or_compute(user, 0, false));
  EXPECT_ERROR(waiting.get_or_compute(user, 0, true), TimeoutError, std::to_string(stuck.pid()));

  while (!waiting.put(user, 0, {})) {
  }
  waiting.drain(user);
  EXPECT_EQ(hasty.shared->wedged, 1);
  stuck.kill();
  compute(route, 0);
}

TEST_F(StormCache, CountsAnEntryThatNoKeyFinds) {
  put(0);
  cache.put("stray", {});
  route.drain(user);
  EXPECT_EQ(shared.miscounted, 1);
  EXPECT_THAT(first_failure(), HasSubstr("counts 2 entries, but has 1"));
}

TEST_F(StormCache, CountsLookupsThatTheCacheMissedOrInvented) {
  ++shared.caches[0].hits;
  route.drain(user);
  EXPECT_EQ(shared.miscounted, 1);
  // The route does not record the lookups with which the first drain ended.
  --shared.caches[0].hits;
  route.drain(user);
  EXPECT_EQ(shared.miscounted, 2);
}

TEST_F(StormCache, CountsEachStatisticThatDisagreesWithTheValues) {
  const std::vector<Message> values{put(0), put(1)};
  const CacheStats right = cache.stats();
  const auto failures = [&](const CacheStats& stats, std::span<const Message> contents) {
    check_contents(storm, stats, contents);
    return shared.miscounted.exchange(0);
  };
  const auto with = [&](std::uint64_t CacheStats::*field, std::uint64_t value) {
    CacheStats stats = right;
    stats.*field = value;
    return stats;
  };
  EXPECT_EQ(failures(right, values), 0);
  EXPECT_EQ(failures(with(&CacheStats::capacity, right.bytes - 1), values), 1);
  EXPECT_EQ(failures(with(&CacheStats::entries, 1), values), 1);
  EXPECT_EQ(failures(with(&CacheStats::bytes, 19'999), values), 2);
  EXPECT_EQ(failures({.name = {}, .capacity = mib, .bytes = 1}, {}), 1);
  EXPECT_EQ(failures({.name = {}, .held = {0, 1}}, {}), 1);
  EXPECT_EQ(failures({.name = {}, .device_held = {1, 0}}, {}), 1);
}

TEST_F(StormRoute, CountsAKeyThatAGrowingCacheLostOrMixedUp) {
  GrowingCacheRoute route({storm, domain, 0});
  route.maintain();
  while (shared.growing_cache.generation == 1) {
    send(route);
    route.maintain();
  }
  EXPECT_FALSE(domain.find_cache(GrowingCacheRoute::name_of(1)));
  const Cache cache = domain.cache(GrowingCacheRoute::name_of(2));
  EXPECT_TRUE(eventually([&] {
    for (int sends = 0; sends < 100; ++sends) send(route);
    return cache.contains(0);
  }));
  read(route);
  EXPECT_FALSE(shared.has_failure);

  cache.put(1, cache.get(0).value());
  cache.remove(0);
  route.drain(user);
  EXPECT_EQ(shared.missing, 1);
  EXPECT_EQ(shared.corrupt, 1);
}

TEST(StormPattern, NoticesEveryChangedByteAndAnotherKeyOrSize) {
  std::vector<std::byte> bytes(21);
  fill_pattern(bytes, 5);
  EXPECT_TRUE(has_pattern(bytes, 5));
  EXPECT_FALSE(has_pattern(bytes, 6));
  EXPECT_FALSE(has_pattern(std::span(bytes).first(16), 5));
  for (std::byte& byte : bytes) {
    byte ^= std::byte{1};
    EXPECT_FALSE(has_pattern(bytes, 5));
    byte ^= std::byte{1};
  }
}

using StormAudit = InSmallDomain;

TEST_F(StormAudit, ChecksATensorOnArrivalAndAgainAtItsRelease) {
  Counter corrupt = 0;
  CheckedTensors tensors;
  tensors.emplace_back(domain, 100, 7, corrupt);
  Message message = pack(42, tensors, 30);
  EXPECT_EQ(id_of(message), 42);
  unpack(message, corrupt);
  EXPECT_EQ(corrupt, 0);

  tensors[0].tensor().data<std::uint8_t>()[99] ^= 1;
  const CheckedTensors arrived = unpack(message, corrupt);
  EXPECT_EQ(corrupt, 1);
  tensors.clear();
  EXPECT_EQ(corrupt, 2);

  EXPECT_EQ(id_of(Message({}, std::string(message.payload()))), std::nullopt);
  message.set_payload(std::string(message.payload()) + "x");
  EXPECT_EQ(id_of(message), std::nullopt);
}

TEST_F(StormAudit, CountsHeldUnfreedAndUnpunchedBytesAsLeaked) {
  const DomainAuditor auditor(domain);
  std::string ticket = domain.ticket(filled(domain, mib, 1));
  EXPECT_EQ(auditor.leaked_bytes(), chunk);
  static_cast<void>(redeem(ticket));
  EXPECT_EQ(auditor.leaked_bytes(), 0);

  static_cast<void>(domain.queue("in the heap, though nobody holds it"));
  EXPECT_GT(auditor.leaked_bytes(), 0);
  domain.remove_queue("in the heap, though nobody holds it");
  EXPECT_EQ(auditor.leaked_bytes(), 0);

  auditor.region().heap[3 * chunk] = std::byte{1};
  EXPECT_GT(auditor.leaked_bytes(), 0);
}

TEST_F(StormAudit, ARecoveryLastsUntilSomeoneElseReapsTheMember) {
  const DomainAuditor auditor(domain);
  Child holder = start_holder(domain);
  EXPECT_EQ(auditor.live_members(), 2);
  const KillRecord record{member_with_id(auditor.region(), 1), detail::Clock::now() - 70ms};

  RecoveryTimer never;
  never.add(record);
  EXPECT_EQ(never.poll(auditor.region(), 1h), 0);
  EXPECT_TRUE(never.is_waiting());
  EXPECT_EQ(never.poll(auditor.region(), 1ms), 1);

  RecoveryTimer recoveries;
  recoveries.add(record);
  holder.kill();
  EXPECT_EQ(auditor.live_members(), 1);
  EXPECT_TRUE(eventually(
      [&] { return recoveries.poll(auditor.region(), 1h) == 0 && !recoveries.is_waiting(); }));
  EXPECT_GE(recoveries.longest(), 70);
  EXPECT_EQ(recoveries.median(), recoveries.longest());
}

TEST(StormWatchdog, ReportsOnceThatACountStandsStill) {
  Watchdog watchdog;
  for (std::uint64_t count = 1; count < 5; ++count)
    EXPECT_FALSE(watchdog.has_stalled(count, 2s, 3s));
  EXPECT_FALSE(watchdog.has_stalled(4, 2s, 3s));
  EXPECT_TRUE(watchdog.has_stalled(4, 2s, 3s));
  EXPECT_FALSE(watchdog.has_stalled(4, 2s, 3s));
}

TEST(StormResources, GrowthOfEachKindIsFound) {
  Resources early{.registry_bytes = mib};
  early.add_process(getpid());
  EXPECT_THAT(find_growth(early, early), IsEmpty());

  std::vector<Descriptor> descriptors;
  std::vector<std::unique_ptr<SharedArray<char>>> mappings;
  for (int i = 0; i < 32; ++i) {
    descriptors.emplace_back(dup(STDERR_FILENO));
    mappings.push_back(std::make_unique<SharedArray<char>>());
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

// Makes a loader's totals from times in the dataset, in collation, in the wait and in the trainer.
detail::LoaderStats loader_totals(std::uint32_t workers, std::uint64_t batches,
                                  std::array<std::uint64_t, 4> times) {
  detail::LoaderStats stats;
  stats.workers = workers;
  stats.batches = batches;
  stats.dataset_time = times[0];
  stats.collation_time = times[1];
  stats.wait_time = times[2];
  stats.trainer_time = times[3];
  return stats;
}

TEST(DomainReport, NamesTheBottleneckOfALoader) {
  const auto judge = [](std::uint32_t workers, std::array<std::uint64_t, 4> times) {
    return std::string(enum_name(detail::find_bottleneck(loader_totals(workers, 9, times))));
  };
  EXPECT_EQ(judge(2, {0, 0, 0, 0}), "idle");
  EXPECT_EQ(judge(2, {190, 10, 20, 80}), "dataset");
  EXPECT_EQ(judge(2, {10, 190, 20, 80}), "collation");
  // The workers keep up, and the trainer has waited only for the first batch, or for their start.
  EXPECT_EQ(judge(2, {100, 10, 20, 80}), "trainer");
  detail::LoaderStats started_slowly = loader_totals(2, 9, {100, 10, 900, 80});
  started_slowly.start_time = 880;
  EXPECT_EQ(detail::find_bottleneck(started_slowly), detail::LoaderBottleneck::trainer);
  EXPECT_EQ(judge(2, {5, 1, 900, 80}), "other");
  // One slow sample holds up the batches of all the workers.
  EXPECT_EQ(judge(8, {100, 10, 50, 50}), "dataset");
  EXPECT_EQ(judge(0, {30, 30, 60, 40}), "trainer");
  EXPECT_EQ(judge(0, {50, 10, 60, 40}), "dataset");
}

TEST(DomainReport, JudgesALoaderByItsTotalsIfAnIntervalShowsLittle) {
  const auto judge = [](std::uint64_t batches, std::array<std::uint64_t, 4> times) {
    const detail::LoaderStats before = loader_totals(1, 10, {1000, 0, 500, 500});
    return std::string(
        enum_name(measure_activity(before, loader_totals(1, batches, times), 1).bottleneck));
  };
  EXPECT_EQ(judge(10, {1010, 0, 500, 510}), "dataset");
  EXPECT_EQ(judge(10, {1000, 0, 500, 510}), "trainer");
  EXPECT_EQ(judge(20, {1005, 0, 500, 510}), "trainer");
  // A dead worker's work in progress no longer counts.
  EXPECT_EQ(judge(10, {900, 0, 500, 500}), "idle");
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
  EXPECT_NO_THROW(domain.check_no_leaks(wait_limit));
  holder.join();
}

}  // namespace
}  // namespace tensorlease::cli
