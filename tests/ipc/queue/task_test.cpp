// SPDX-License-Identifier: Apache-2.0
// Tests tasks, and senders that take a dead sender's place.
#include <future>
#include <set>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using Tasks = InSmallDomain;
using ManyTasks = InDomain;
using Restarts = InSmallDomain;

Task next_task(const Queue& queue) { return queue.take(wait_limit).value(); }

// Starts a process that takes a task and keeps it.
Child start_taker(const Queue& queue) {
  auto child = Child::fork([&](Parent& parent) {
    const Task task = next_task(queue);
    parent.post_and_linger();
  });
  child.await();
  return child;
}

template <typename Channel>
Child start_lingering_sender(const Channel& channel) {
  auto child = Child::fork([&](Parent& parent) {
    channel.begin_sending();
    parent.post_and_linger();
  });
  child.await();
  return child;
}

TEST_F(Tasks, AFinishedTaskIsGone) {
  const Queue queue = domain.queue("q");
  put(queue, numbered(domain, 7));
  {
    Task task = next_task(queue);
    EXPECT_EQ(task.attempt(), 1U);
    EXPECT_EQ(queue.size(), 0U);
    EXPECT_EQ(domain.stats().queues.at(0).taken, 1U);
    task.finish();
    task.finish();
    scribble(domain);
    EXPECT_EQ(number_of(task.message()), 7);
  }
  EXPECT_FALSE(queue.take(0s));
  domain.check_no_leaks();
}

TEST_F(Tasks, ADeadTakersTaskGoesToAnotherReceiver) {
  const Queue queue = domain.queue("q");
  put(queue, {{{"t", filled(domain, most, 7)}}, std::string(5000, 'x')});
  Child taker = start_taker(queue);
  taker.stop();
  EXPECT_FALSE(queue.take(50ms));
  taker.kill();
  scribble(domain);
  Task task = next_task(queue);
  EXPECT_EQ(task.attempt(), 2U);
  EXPECT_TRUE(is_filled(task.message().at("t"), 7));
  EXPECT_EQ(task.message().payload(), std::string(5000, 'x'));
  task.finish();
}

TEST_F(Tasks, AnUnfinishedTaskComesBeforeNewerMessages) {
  const Queue queue = domain.queue("q");
  for (int number = 0; number < 3; ++number) put(queue, numbered(domain, number));
  Task task = next_task(queue);
  task = next_task(queue);
  EXPECT_EQ(number_of(task.message()), 1);
  EXPECT_EQ(queue.size(), 2U);
  EXPECT_EQ(domain.stats().queues.at(0).depth, 2U);
  EXPECT_EQ(number_of(next(queue)), 0);
  EXPECT_EQ(number_of(next(queue)), 2);
}

TEST_F(Tasks, ASlowTaskDoesNotStopTheQueue) {
  const Queue queue = domain.queue("q", {.capacity = 1});
  put(queue, numbered(domain, -1));
  const Task slow = next_task(queue);
  for (int number = 0; number < 100; ++number) {
    ASSERT_TRUE(queue.try_send(numbered(domain, number)));
    next_task(queue).finish();
  }
  EXPECT_EQ(number_of(slow.message()), -1);
}

TEST_F(Tasks, ATaskThatAlwaysFailsIsReportedOnce) {
  const Queue queue = domain.queue("q", {.max_attempts = 2});
  put(queue, numbered(domain, 5));
  start_taker(queue).kill();
  start_taker(queue).kill();
  try {
    static_cast<void>(queue.take(wait_limit));
    ADD_FAILURE() << "the task was not reported";
  } catch (const TaskError& error) {
    EXPECT_EQ(number_of(error.message()), 5);
    EXPECT_TRUE(std::string_view(error.what()).starts_with("a task of queue \"q\" was taken 2"));
  }
  EXPECT_FALSE(queue.try_receive());
  EXPECT_EQ(domain.stats().queues.at(0).failed, 1U);
  domain.check_no_leaks();
}

TEST_F(Tasks, TheStreamWaitsForAnotherProcessesTask) {
  const Queue queue = domain.queue("q");
  put(queue, numbered(domain, 1));
  queue.close();
  Child taker = start_taker(queue);
  EXPECT_FALSE(queue.try_receive());
  EXPECT_FALSE(queue.ended());
  auto waiting = std::async(std::launch::async, [&] { return number_of(next(queue)); });
  taker.kill();
  EXPECT_EQ(waiting.get(), 1);
  EXPECT_TRUE(queue.ended());
}

TEST_F(Tasks, TwoTakersWithTasksDoNotWaitForEachOther) {
  const Queue queue = domain.queue("q");
  for (int number = 0; number < 2; ++number) put(queue, numbered(domain, number));
  queue.close();
  const Child other = start_taker(queue);
  Task own = next_task(queue);
  EXPECT_TRUE(queue.ended());
  own.finish();
  EXPECT_FALSE(queue.ended());
}

TEST_F(Tasks, AForkedChildCannotEndItsParentsTask) {
  const Queue queue = domain.queue("q");
  for (int number = 0; number < 2; ++number) put(queue, numbered(domain, number));
  Task finished = next_task(queue);
  std::optional<Task> dropped = next_task(queue);
  Child::fork([&](Parent&) {
    finished.finish();
    dropped.reset();
  }).join();
  EXPECT_EQ(queue.size(), 0U);
  EXPECT_EQ(domain.stats().queues.at(0).taken, 2U);
}

TEST_F(Tasks, OptionsAreChecked) {
  EXPECT_THROW((void)domain.queue("q", {.max_attempts = 0}), InvalidArgument);
  EXPECT_THROW((void)domain.queue("q", {.max_attempts = 65'536}), InvalidArgument);
  EXPECT_THROW((void)domain.queue("q", {.restart_timeout = -1s}), InvalidArgument);
  const Queue queue = domain.queue("q", {.restart_timeout = 1s, .max_attempts = 65'535});
  EXPECT_THROW((void)domain.queue("q", {.max_attempts = 3}), InvalidArgument);
  EXPECT_THROW((void)domain.queue("q", {.restart_timeout = 2s}), InvalidArgument);
}

TEST_F(ManyTasks, EveryUnfinishedTaskComesBack) {
  constexpr std::size_t count = 1000;
  const Queue queue = domain.queue("q", {.capacity = 2});
  std::vector<Task> tasks;
  for (std::size_t number = 0; number < count; ++number) {
    put(queue, numbered(domain, static_cast<std::int64_t>(number)));
    tasks.push_back(next_task(queue));
  }
  tasks.clear();
  std::set<std::int64_t> numbers;
  while (const auto message = queue.try_receive()) numbers.insert(number_of(*message));
  EXPECT_EQ(numbers.size(), count);
  domain.check_no_leaks();
}

TEST_F(ManyTasks, TheLimitIsAnErrorThatLosesNothing) {
  const Queue queue = domain.queue("q");
  std::vector<Task> tasks;
  while (tasks.size() < Queue::max_tasks) {
    put(queue, {});
    tasks.push_back(next_task(queue));
  }
  put(queue, numbered(domain, 1));
  EXPECT_THROW((void)queue.take(0s), LimitError);
  tasks.front().finish();
  EXPECT_EQ(number_of(next_task(queue).message()), 1);
}

TEST_F(Restarts, ASenderTakesOnlyADeadSendersPlace) {
  const Queue queue = domain.queue("q", {.senders = 2});
  Child first = start_lingering_sender(queue);
  Child second = start_lingering_sender(queue);
  EXPECT_THROW(queue.begin_sending(), LimitError);
  first.kill();
  put(queue, numbered(domain, 1));
  second.kill();
  EXPECT_EQ(number_of(next(queue)), 1);
  EXPECT_FALSE(queue.ended());
  queue.finish_sending();
  EXPECT_TRUE(queue.ended());
}

TEST_F(Restarts, TheStreamWaitsForALoneSender) {
  const Queue queue = domain.queue("q", {.senders = 1, .restart_timeout = Timeout::max()});
  start_lingering_sender(queue).kill();
  EXPECT_FALSE(queue.receive(30ms));
  EXPECT_FALSE(queue.ended());
  queue.finish_sending();
  EXPECT_TRUE(queue.ended());
}

TEST_F(Restarts, TheStreamEndsIfNobodyComes) {
  const Queue queue = domain.queue("q", {.senders = 1, .restart_timeout = 50ms});
  start_lingering_sender(queue).kill();
  EXPECT_FALSE(queue.ended());
  EXPECT_FALSE(queue.receive(wait_limit));
  EXPECT_TRUE(queue.ended());
  EXPECT_THROW(queue.begin_sending(), LimitError);
}

TEST_F(Restarts, ATopicWaitsToo) {
  const Topic topic = domain.topic("t", {.senders = 1, .restart_timeout = Timeout::max()});
  const Subscription subscription = topic.subscribe();
  start_lingering_sender(topic).kill();
  EXPECT_FALSE(subscription.ended());
  put(topic, numbered(domain, 1));
  topic.finish_sending();
  EXPECT_EQ(number_of(next(subscription)), 1);
  EXPECT_TRUE(subscription.ended());
}

}  // namespace
}  // namespace tensorlease::test
