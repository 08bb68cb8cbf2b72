// SPDX-License-Identifier: Apache-2.0
// Tests a queue's calls, its options, its lifetime and the end of its stream.
#include <csignal>
#include <future>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using Queues = InSmallDomain;
using EndOfStream = InSmallDomain;

// Starts `call` in a thread and checks that it waits.
template <typename Call>
auto blocked(Call call) {
  auto result = std::async(std::launch::async, call);
  EXPECT_EQ(result.wait_for(30ms), std::future_status::timeout);
  return result;
}

// Returns whether a receiver that is already waiting sees the end of the stream once `event`
// happens.
bool ends_after(const Queue& queue, const std::function<void()>& event) {
  EXPECT_FALSE(queue.ended());
  auto receiver = blocked([&] { return queue.receive(wait_limit); });
  event();
  return receiver.wait_for(5s) == std::future_status::ready && !receiver.get() && queue.ended();
}

TEST_F(Queues, HoldExactlyTheirCapacityAndKeepOrder) {
  for (const int capacity : {1, 2, 3, 8, 100}) {
    const Queue queue = domain.queue(std::to_string(capacity), {.capacity = capacity});
    EXPECT_EQ(queue.capacity(), capacity);
    for (int lap = 0; lap < 3; ++lap) {
      for (int n = 0; n < capacity; ++n) ASSERT_TRUE(queue.try_send(numbered(domain, n)));
      EXPECT_FALSE(queue.try_send(numbered(domain, -1)));
      EXPECT_EQ(queue.size(), capacity);
      for (int n = 0; n < capacity; ++n) EXPECT_EQ(number_of(queue.try_receive().value()), n);
      EXPECT_FALSE(queue.try_receive());
      EXPECT_EQ(queue.size(), 0U);
    }
  }
  EXPECT_EQ(domain.stats().held, Usage{});
}

TEST_F(Queues, AFullOneMakesTheSenderWait) {
  const Queue queue = domain.queue("q", {.capacity = 1});
  queue.send(numbered(domain, 1));
  auto sender = Child::fork([&](Parent& parent) {
    parent.post();
    queue.send(numbered(domain, 2));
    parent.post();
  });
  sender.await();
  EXPECT_FALSE(eventually(50ms, [&] { return sender.has_posted(); }));
  EXPECT_EQ(number_of(next(queue)), 1);
  sender.await();
  EXPECT_EQ(number_of(next(queue)), 2);
}

TEST_F(Queues, AnEmptyOneMakesTheReceiverWait) {
  const Queue queue = domain.queue("q");
  auto receiver = Child::fork([&](Parent& parent) {
    parent.post();
    parent.post(queue.receive().value().payload());
  });
  receiver.await();
  EXPECT_FALSE(eventually(50ms, [&] { return receiver.has_posted(); }));
  put(queue, numbered(domain, 1));
  EXPECT_EQ(receiver.await(), "1");
}

TEST_F(Queues, TimeoutsHold) {
  const Queue queue = domain.queue("q", {.capacity = 1});
  for (const auto timeout : {-5ms, 0ms, 1ms, 60ms}) {
    EXPECT_TRUE(lasts(timeout, [&] { EXPECT_FALSE(queue.receive(timeout)); }));
    EXPECT_FALSE(queue.ended());
    EXPECT_TRUE(queue.send({}, timeout));
    EXPECT_TRUE(lasts(timeout, [&] { EXPECT_FALSE(queue.send(numbered(domain, 1), timeout)); }));
    EXPECT_TRUE(queue.receive(timeout));
  }
  EXPECT_FALSE(queue.receive(Timeout::min()));
  EXPECT_EQ(domain.stats().held, Usage{});
}

TEST_F(Queues, SignalsNeitherShortenNorLengthenATimeout) {
  auto receiver = Child::fork([&](Parent& parent) {
    struct sigaction interrupt {};
    interrupt.sa_handler = [](int) {};
    checked(::sigaction(SIGUSR1, &interrupt, nullptr), "sigaction");
    const Queue queue = domain.queue("q");
    parent.post();
    EXPECT_TRUE(lasts(150ms, [&] { EXPECT_FALSE(queue.receive(150ms)); }));
    parent.post_and_linger();
  });
  receiver.await();
  EXPECT_TRUE(
      eventually([&] { return ::kill(receiver.pid(), SIGUSR1) == 0 && receiver.has_posted(); }));
}

TEST_F(Queues, AnUnboundedOneGrowsAndKeepsOrder) {
  const Queue queue = domain.queue("q", {.capacity = Queue::unbounded});
  EXPECT_EQ(queue.capacity(), Queue::unbounded);
  std::int64_t sent = 0;
  std::int64_t received = 0;
  for (const int burst : {10, 100, 1000, 5000, 10}) {
    Child::fork([&](Parent&) {
      for (int n = 0; n < burst; ++n) ASSERT_TRUE(queue.try_send(numbered(domain, sent + n)));
    }).join();
    sent += burst;
    EXPECT_EQ(queue.size(), sent - received);
    while (received < sent - burst / 2) ASSERT_EQ(number_of(next(queue)), received++);
  }
  queue.close();
  while (auto message = queue.try_receive()) ASSERT_EQ(number_of(*message), received++);
  EXPECT_EQ(received, sent);
  EXPECT_TRUE(queue.ended());
}

TEST_F(Queues, OneStorageMayWaitThousandsOfTimes) {
  constexpr int count = 5000;
  const Queue queue = domain.queue("q", {.capacity = Queue::unbounded});
  {
    const Tensor view = filled(domain, 6 * mib, 7).slice(0, 0, 8);
    for (int n = 0; n < count; ++n) put(queue, {{"t", view}});
  }
  for (int n = 1; n < count; ++n) ASSERT_TRUE(is_filled(next(queue).at("t"), 7));
  scribble(domain);
  EXPECT_TRUE(is_filled(next(queue).at("t"), 7));
  EXPECT_EQ(domain.stats().held, Usage{});
}

TEST_F(Queues, TheFirstToNameOneFixesItsOptions) {
  EXPECT_FALSE(domain.find_queue("batches"));
  const Queue queue = domain.queue("batches", {.capacity = 8, .senders = 2});
  const auto open = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    EXPECT_EQ(joined.find_queue("batches").value().name(), "batches");
    EXPECT_EQ(joined.queue("batches").capacity(), 8U);
    EXPECT_EQ(joined.queue("batches", {.senders = 2, .temporary = false}).capacity(), 8U);
    EXPECT_ERROR(joined.queue("batches", {.capacity = 9}), InvalidArgument, "batches", "8", "9");
    EXPECT_ERROR(joined.queue("batches", {.senders = 3}), InvalidArgument, "senders", "2", "3");
    EXPECT_ERROR(joined.queue("batches", {.temporary = true}), InvalidArgument, "temporary");
  };
  Child::exec(open, {domain.name()}).join();
  EXPECT_ERROR(domain.queue("batches", {.capacity = 9}), InvalidArgument);
  EXPECT_EQ(domain.queue("other").capacity(), 64U);
}

TEST_F(Queues, BadNamesAndOptionsCreateNothing) {
  EXPECT_ERROR(domain.queue(""), InvalidArgument);
  EXPECT_ERROR(domain.queue(std::string(201, 'x')), InvalidArgument, "201", "200");
  EXPECT_ERROR(domain.queue("q", {.capacity = 0}), InvalidArgument, "capacity");
  EXPECT_ERROR(domain.queue("q", {.capacity = Queue::max_capacity + 1}), InvalidArgument,
               "16777217");
  EXPECT_ERROR(domain.queue("q", {.capacity = Queue::max_capacity}), OutOfMemory);
  EXPECT_ERROR(domain.queue("q", {.senders = SIZE_MAX}), Error, "senders");
  EXPECT_TRUE(domain.stats().queues.empty());
}

TEST_F(Queues, OneLastsWithoutHandlesUntilItIsRemoved) {
  put(domain.queue("q"), {{"t", filled(domain, most, 7)}});
  scribble(domain);
  EXPECT_EQ(domain.queue("q").size(), 1U);
  EXPECT_TRUE(domain.remove_queue("q"));
  EXPECT_FALSE(domain.find_queue("q"));
  EXPECT_FALSE(domain.remove_queue("q"));
  EXPECT_TRUE(fits(domain, most));
}

TEST_F(Queues, ARemovedOneServesItsHandlesWhileItsNameIsReused) {
  const Queue old = domain.queue("q", {.capacity = 2});
  put(old, numbered(domain, 1));
  Child::fork([&](Parent&) { EXPECT_TRUE(domain.remove_queue("q")); }).join();
  const Queue successor = domain.queue("q", {.capacity = 3});
  put(old, numbered(domain, 2));
  scribble(domain);
  EXPECT_FALSE(successor.try_receive());
  EXPECT_EQ(number_of(next(old)), 1);
  EXPECT_EQ(number_of(next(old)), 2);
}

TEST_F(Queues, ATemporaryOneEndsWithItsLastHandleEvenByDeath) {
  std::optional<Queue> queue = domain.queue("q", {.temporary = true});
  put(*queue, {{"t", filled(domain, most, 7)}});
  auto heir = Child::fork([](Parent& parent) { parent.post_and_linger(); });
  queue.reset();
  EXPECT_FALSE(fits(domain, most));
  EXPECT_EQ(domain.queue("q").size(), 1U);
  heir.kill();
  EXPECT_TRUE(eventually(1s, [&] { return fits(domain, most); }));
  EXPECT_FALSE(domain.find_queue("q"));
}

TEST_F(Queues, ThousandsComeAndGoWithoutATrace) {
  const Tensor tensor = filled(domain, 64, 7);
  for (int n = 0; n < 5000; ++n) {
    const Queue queue = domain.queue(std::to_string(n % 2500), {.capacity = 2, .temporary = true});
    ASSERT_EQ(queue.size(), 0U);
    put(queue, {{"t", tensor}, {"u", filled(domain, 16 * kib, 1).slice(0, 0, 1)}});
  }
  EXPECT_TRUE(domain.stats().queues.empty());
  EXPECT_EQ(domain.stats().held, (Usage{1, 64}));
}

TEST_F(EndOfStream, CloseRefusesSendsAndKeepsWhatWasSent) {
  const Queue queue = domain.queue("batches");
  put(queue, numbered(domain, 1));
  Child::fork([&](Parent&) { queue.close(); }).join();
  queue.close();
  EXPECT_ERROR(queue.try_send(numbered(domain, 2)), ClosedError, "batches");
  EXPECT_FALSE(queue.ended());
  EXPECT_EQ(number_of(next(queue)), 1);
  EXPECT_TRUE(queue.ended());
  EXPECT_TRUE(lasts(0ms, [&] { EXPECT_FALSE(queue.receive(wait_limit)); }));
  EXPECT_EQ(domain.stats().held, Usage{});
}

TEST_F(EndOfStream, CloseWakesWaitingReceiversAndSenders) {
  const Queue empty = domain.queue("empty");
  EXPECT_TRUE(ends_after(empty, [&] { empty.close(); }));

  const Queue full = domain.queue("full", {.capacity = 1});
  put(full, {});
  auto sender = blocked([&] { put(full, {}); });
  full.close();
  EXPECT_TRUE(lasts(0ms, [&] { EXPECT_ERROR(sender.get(), ClosedError); }));
}

TEST_F(EndOfStream, ComesWhenEveryDeclaredSenderHasFinishedLeftOrDied) {
  const Queue queue = domain.queue("q", {.senders = 4});
  const auto send = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    std::optional<Queue> own = joined.queue("q");
    put(*own, numbered(joined, 1));
    if (parent.arg(1) == "exit") return;
    if (parent.arg(1) == "finish") own->finish_sending();
    if (parent.arg(1) == "drop") own.reset();
    parent.post_and_linger();
  };
  Child::exec(send, {domain.name(), "exit"}).join();
  std::vector<Child> senders;
  for (const char* how : {"finish", "drop", "stay"}) {
    EXPECT_EQ(number_of(next(queue)), 1);
    EXPECT_FALSE(queue.ended()) << "not all have begun";
    senders.push_back(Child::exec(send, {domain.name(), how}));
    senders.back().await();
  }
  EXPECT_EQ(number_of(next(queue)), 1);
  senders.back().stop();
  EXPECT_TRUE(ends_after(queue, [&] { senders.back().kill(); }));
  EXPECT_ERROR(queue.try_send({}), ClosedError);
}

TEST_F(EndOfStream, APollingReceiverNoticesASenderThatDiedBeforeSending) {
  const Queue queue = domain.queue("q", {.senders = 1});
  auto sender = Child::fork([&](Parent& parent) {
    queue.begin_sending();
    parent.post_and_linger();
  });
  sender.await();
  EXPECT_FALSE(queue.ended());
  sender.kill();
  EXPECT_TRUE(eventually(5s, [&] { return !queue.try_receive() && queue.ended(); }));
}

TEST_F(EndOfStream, AForkedBystanderIsNoSender) {
  std::optional<Queue> queue = domain.queue("q", {.senders = 1});
  queue->begin_sending();
  Child::fork([&](Parent&) { queue.reset(); }).join();
  const auto bystander = Child::fork([](Parent& parent) { parent.post_and_linger(); });
  EXPECT_TRUE(ends_after(*queue, [&] { queue->finish_sending(); }));
}

TEST_F(EndOfStream, AProcessIsOneSenderAndOneTooManyIsAnError) {
  const Queue queue = domain.queue("batches", {.senders = 1});
  queue.begin_sending();
  queue.begin_sending();
  put(domain.queue("batches"), {});
  Child::fork([&](Parent&) {
    EXPECT_ERROR(queue.begin_sending(), LimitError, "batches", "1");
    EXPECT_ERROR(queue.try_send({}), LimitError);
  }).join();
  next(queue);
  EXPECT_FALSE(queue.ended());
}

TEST_F(EndOfStream, WithoutDeclaredSendersOnlyCloseBringsIt) {
  const Queue queue = domain.queue("q");
  Child::fork([&](Parent&) {
    put(queue, {});
    queue.finish_sending();
  }).join();
  next(queue);
  EXPECT_TRUE(ends_after(queue, [&] { queue.close(); }));
}

}  // namespace
}  // namespace tensorlease::test
