// SPDX-License-Identifier: Apache-2.0
// Tests a topic's calls, its policies, its subscribers and the end of its stream.
#include <atomic>
#include <future>
#include <thread>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using Topics = InSmallDomain;

constexpr TopicOptions latest{.policy = TopicPolicy::latest};

// Starts a child that subscribes and never reads.
Child start_idler(const Topic& topic) {
  auto child = Child::fork([&](Parent& parent) {
    const Subscription subscription = topic.subscribe();
    parent.post_and_linger();
  });
  child.await();
  return child;
}

TEST_F(Topics, GiveEverySubscriberTheSameMemory) {
  const Topic topic = domain.topic("frames");
  const auto subscribe = [](Parent& parent) {
    const Subscription subscription = Domain::join(parent.arg(0)).topic("frames").subscribe();
    const Message message = next(subscription);
    EXPECT_TRUE(is_filled(message.at("t"), 1));
    EXPECT_EQ(message.payload(), std::string(1000, 'p'));
    parent.ask();
    EXPECT_TRUE(is_filled(message.at("t"), 2));
  };
  // There are more subscribers than a slot has hold words.
  std::vector<Child> children;
  while (children.size() < 8) children.push_back(Child::exec(subscribe, {domain.name()}));
  ASSERT_TRUE(topic.wait_for_subscribers(8, wait_limit));

  const Tensor tensor = filled(domain, most, 1);
  put(topic, {{{"t", tensor}}, std::string(1000, 'p')});
  for (Child& child : children) child.await();
  std::memset(tensor.data(), 2, most);
  for (Child& child : children) child.post();
  for (Child& child : children) child.join();
  EXPECT_EQ(topic.subscribers(), 0U);
}

TEST_F(Topics, StartASubscriberAtTheNextMessage) {
  const Topic topic = domain.topic("t", {.capacity = 2});
  for (int unheard = 0; unheard < 5; ++unheard) ASSERT_TRUE(topic.try_send(numbered(domain, 0)));
  domain.check_no_leaks(0s);

  const Subscription early = topic.subscribe();
  put(topic, numbered(domain, 1));
  const Subscription late = topic.subscribe();
  put(topic, numbered(domain, 2));
  EXPECT_EQ(early.size(), 2U);
  EXPECT_EQ(late.size(), 1U);
  EXPECT_EQ(number_of(next(late)), 2);
  EXPECT_EQ(number_of(next(early)), 1);
  EXPECT_EQ(number_of(next(early)), 2);
  EXPECT_TRUE(lasts(50ms, [&] { EXPECT_FALSE(late.receive(50ms)); }));
  EXPECT_FALSE(late.ended());
  domain.check_no_leaks(0s);
}

TEST_F(Topics, WaitForTheSlowestAndSendToAllOrNone) {
  const Topic topic = domain.topic("t", {.capacity = 1});
  const Subscription quick = topic.subscribe();
  const Subscription slow = topic.subscribe();
  put(topic, {{"t", filled(domain, most, 7)}});
  next(quick);
  EXPECT_TRUE(lasts(50ms, [&] { EXPECT_FALSE(topic.send(numbered(domain, 1), 50ms)); }));
  EXPECT_FALSE(quick.try_receive());
  scribble(domain);

  auto sender = std::async(std::launch::async, [&] { put(topic, numbered(domain, 2)); });
  EXPECT_TRUE(is_filled(next(slow).at("t"), 7));
  sender.get();
  EXPECT_EQ(number_of(next(quick)), 2);
  EXPECT_TRUE(fits(domain, most));
}

TEST_F(Topics, AreNotHeldBackByOneThatLeavesOrDies) {
  const Topic topic = domain.topic("t", {.capacity = 1});
  const Subscription leaver = topic.subscribe();
  Child victim = start_idler(topic);
  put(topic, {{"t", filled(domain, most, 7)}});
  leaver.close();
  EXPECT_TRUE(leaver.ended());
  EXPECT_FALSE(leaver.receive());

  victim.stop();
  EXPECT_EQ(topic.subscribers(), 1U);
  EXPECT_FALSE(topic.send({}, 50ms));
  EXPECT_FALSE(fits(domain, most));
  victim.kill_unreaped();
  EXPECT_TRUE(topic.send({}, wait_limit));
  EXPECT_TRUE(fits(domain, most));
}

TEST_F(Topics, ReleaseWhatOnlyTheDeadHadUnreadWithNoFurtherCall) {
  const Topic topic = domain.topic("t");
  Child victim = start_idler(topic);
  put(topic, numbered(domain, 1));
  EXPECT_ERROR(domain.check_no_leaks(0s), LeakError, "topic \"t\" holds 8 B");
  victim.kill();
  domain.check_no_leaks(wait_limit);
}

TEST_F(Topics, ThatKeepTheLatestNeverWaitAndKeepNothingElse) {
  const Topic topic = domain.topic("t", latest);
  Child stopped = start_idler(topic);
  stopped.stop();
  const Subscription slow = topic.subscribe();
  EXPECT_FALSE(slow.try_receive());
  for (int number = 1; number <= 100; ++number) {
    ASSERT_TRUE(topic.try_send(numbered(domain, number)));
  }
  EXPECT_EQ(domain.stats().held, (Usage{1, 8}));
  EXPECT_EQ(slow.size(), 1U);
  const Message kept = next(slow);
  EXPECT_FALSE(slow.try_receive());

  put(topic, numbered(domain, 101));
  topic.close();
  scribble(domain);
  EXPECT_EQ(number_of(kept), 100);
  const Subscription late = topic.subscribe();
  EXPECT_FALSE(late.ended());
  EXPECT_EQ(number_of(next(late)), 101);
  EXPECT_TRUE(late.ended());
}

TEST_F(Topics, KeepOneOrderAmongManySendersAndSubscribers) {
  constexpr std::int64_t senders = 3;
  constexpr std::int64_t total = senders * 1000;
  for (const TopicPolicy policy : {TopicPolicy::wait, TopicPolicy::latest}) {
    const bool waits = policy == TopicPolicy::wait;
    const Topic topic = domain.topic(
        "t", {.policy = policy, .capacity = waits ? 3 : 1, .senders = senders, .temporary = true});
    const auto subscribe = [&](Parent& parent) {
      std::array<std::int64_t, senders> last{-1, -1, -1};
      std::string order;
      std::int64_t count = 0;
      const Subscription subscription = topic.subscribe();
      for (; auto message = subscription.receive(wait_limit); ++count) {
        const std::int64_t number = number_of(*message);
        ASSERT_GT(number, std::exchange(last[number % senders], number));
        if (!waits) order.clear();
        order += std::to_string(number) + ' ';
      }
      EXPECT_TRUE(subscription.ended());
      EXPECT_GE(count, waits ? total : 1);
      parent.post(order);
    };
    std::vector<Child> children;
    while (children.size() < 3) children.push_back(Child::fork(subscribe));
    ASSERT_TRUE(topic.wait_for_subscribers(3, wait_limit));
    for (std::int64_t first = 0; first < senders; ++first) {
      children.push_back(Child::fork([&](Parent& /*parent*/) {
        for (auto number = first; number < total; number += senders) {
          put(topic, numbered(domain, number));
        }
      }));
    }
    const std::string order = children[0].await();
    EXPECT_EQ(children[1].await(), order);
    EXPECT_EQ(children[2].await(), order);
    for (Child& child : children) child.join();
  }
  domain.check_no_leaks(wait_limit);
}

TEST_F(Topics, LetThreadsShareASubscriptionUntilOneClosesIt) {
  const Topic topic = domain.topic("t", {.capacity = 2});
  const Subscription subscription = topic.subscribe();
  std::atomic<std::int64_t> sum{0};
  const auto drain = [&] {
    while (auto message = subscription.receive(wait_limit)) sum += number_of(*message);
    EXPECT_TRUE(subscription.ended());
  };
  std::array threads{std::jthread(drain), std::jthread(drain), std::jthread(drain)};
  for (int number = 1; number <= 1000; ++number) put(topic, numbered(domain, number));
  EXPECT_TRUE(eventually([&] { return sum >= 500'500; }));
  subscription.close();
  for (std::jthread& thread : threads) thread.join();
  EXPECT_EQ(sum, 500'500);
  EXPECT_EQ(topic.subscribers(), 0U);
}

TEST_F(Topics, EndWithTheirSendersAndDeliverWhatWasSent) {
  const Topic topic = domain.topic("t", {.senders = 1});
  const Subscription subscription = topic.subscribe();
  auto sender = Child::fork([&](Parent& parent) {
    put(topic, numbered(domain, 1));
    parent.post_and_linger();
  });
  sender.await();
  sender.kill();
  scribble(domain);
  EXPECT_FALSE(subscription.ended());
  EXPECT_EQ(number_of(next(subscription)), 1);
  EXPECT_FALSE(subscription.receive(wait_limit));
  EXPECT_TRUE(subscription.ended());
  EXPECT_ERROR(topic.send({}), ClosedError, "cannot send on topic \"t\"", "closed");
  EXPECT_FALSE(topic.wait_for_subscribers(2));
}

TEST_F(Topics, LeaveASubscriptionToTheProcessThatMadeIt) {
  const Topic topic = domain.topic("t", {.capacity = 1});
  std::optional<Subscription> subscription = topic.subscribe();
  put(topic, numbered(domain, 1));
  auto child = Child::fork([&](Parent& parent) {
    EXPECT_ERROR(subscription->try_receive(), InvalidArgument, "forked", "subscribe again");
    const Subscription kept = *subscription;
    subscription->close();
    parent.post_and_linger();
  });
  child.await();
  EXPECT_EQ(number_of(next(*subscription)), 1);
  subscription.reset();
  EXPECT_EQ(topic.subscribers(), 0U);
}

TEST_F(Topics, LastUntilRemovedOrIfTemporaryUnused) {
  put(domain.topic("kept", latest), numbered(domain, 1));
  put(domain.topic("brief", {.policy = TopicPolicy::latest, .temporary = true}), {});
  EXPECT_FALSE(domain.find_topic("brief"));
  EXPECT_FALSE(domain.find_queue("kept"));
  {
    const Subscription subscription = domain.find_topic("kept").value().subscribe();
    EXPECT_TRUE(domain.remove_topic("kept"));
    EXPECT_FALSE(domain.remove_topic("kept"));
    EXPECT_EQ(number_of(next(subscription)), 1);
  }
  domain.check_no_leaks(0s);

  // A queue that reuses the topic's record holds its messages as any other queue does.
  const Queue queue = domain.queue("q");
  put(queue, numbered(domain, 2));
  scribble(domain);
  EXPECT_EQ(number_of(next(queue)), 2);
}

TEST_F(Topics, SayWhoIsBehind) {
  const Topic topic = domain.topic("t", {.capacity = 4});
  const Subscription own = topic.subscribe();
  const Child idler = start_idler(topic);
  for (int number = 0; number < 3; ++number) put(topic, numbered(domain, number));
  next(own);

  const TopicStats stats = domain.stats().topics.at(0);
  EXPECT_EQ(std::tie(stats.name, stats.capacity, stats.depth, stats.sent, stats.closed),
            std::tuple("t", 4U, 3U, 3U, false));
  EXPECT_EQ(stats.held, (Usage{3, 24}));
  ASSERT_EQ(stats.subscribers.size(), 2U);
  EXPECT_EQ(stats.subscribers[0].unread, 2U);
  EXPECT_EQ(stats.subscribers[1].unread, 3U);
  EXPECT_EQ(stats.subscribers[1].pid, idler.pid());
}

TEST_F(Topics, RefuseBadOptionsAndStateTheirLimits) {
  const Topic topic = domain.topic("t", {.capacity = 3});
  EXPECT_EQ(domain.topic("t").capacity(), 3U);
  EXPECT_ERROR(domain.topic("t", latest), InvalidArgument, "policy wait, not latest");
  EXPECT_ERROR(domain.topic("t", {.capacity = 4}), InvalidArgument, "capacity 3, not 4");
  EXPECT_ERROR(domain.topic("t", {.senders = 1}), InvalidArgument, "0 senders");
  EXPECT_ERROR(domain.topic("u", {.capacity = 0}), InvalidArgument, "topic \"u\"", "from 1 to");
  EXPECT_ERROR(domain.topic("u", {.capacity = Queue::unbounded}), InvalidArgument, "16777216");
  EXPECT_ERROR(domain.topic("u", {TopicPolicy::latest, 2}), InvalidArgument, "keeps only 1");
  EXPECT_ERROR(domain.topic(""), InvalidArgument, "1 to 200");
  EXPECT_ERROR(topic.wait_for_subscribers(4097), InvalidArgument, "4096");
  EXPECT_TRUE(lasts(50ms, [&] { EXPECT_FALSE(topic.wait_for_subscribers(1, 50ms)); }));

  std::vector<Subscription> all;
  while (all.size() < Topic::max_subscribers) all.push_back(topic.subscribe());
  EXPECT_ERROR(topic.subscribe(), LimitError, "4096 subscribers");
  all[7].close();
  all[7] = topic.subscribe();
  put(topic, numbered(domain, 1));
  EXPECT_EQ(number_of(next(all[7])), 1);
}

}  // namespace
}  // namespace tensorlease::test
