// SPDX-License-Identifier: Apache-2.0
// These tests run the producer and consumer examples.
#include <gtest/gtest.h>
#include <tensorlease/tensorlease.hpp>

#include <csignal>
#include <string>

#include "examples/program.hpp"
#include "support/checks.hpp"

namespace tensorlease::test {
namespace {

std::string lines_for(int steps) {
  std::string text;
  for (int step = 0; step < steps; ++step) text += "786432 bytes of " + std::to_string(step) + "\n";
  return text;
}

/// Waits until a program has made the queue and `depth` messages are in it. This process is a
/// member only while it looks, so that it does not keep the domain alive for the programs.
bool queue_reaches(const std::string& domain, std::size_t depth) {
  return eventually([&] {
    try {
      const auto queue = Domain::join(domain).find_queue("batches");
      return queue && queue->size() == depth;
    } catch (const DomainError&) {
      return false;
    }
  });
}

void expect_success(const Program& producer, const Program& consumer) {
  EXPECT_EQ(producer.wait(), 0) << producer.errors();
  EXPECT_EQ(consumer.wait(), 0) << consumer.errors();
  EXPECT_EQ(consumer.output(), lines_for(20));
}

TEST(ProducerConsumer, ProducerMayStartFirst) {
  const std::string domain = unique_name();
  const Program producer({example("producer"), domain});
  ASSERT_TRUE(queue_reaches(domain, 8));
  expect_success(producer, Program({example("consumer"), domain}));
}

TEST(ProducerConsumer, ConsumerMayStartFirst) {
  const std::string domain = unique_name();
  const Program consumer({example("consumer"), domain});
  ASSERT_TRUE(queue_reaches(domain, 0));
  expect_success(Program({example("producer"), domain}), consumer);
}

TEST(ProducerConsumer, ConsumerGetsWhatAKilledProducerSentAndEnds) {
  const auto domain = Domain::open(unique_name());
  const Program producer({example("producer"), domain.name()});
  ASSERT_TRUE(queue_reaches(domain.name(), 8));
  kill(producer.pid(), SIGKILL);
  ASSERT_EQ(producer.wait(), 128 + SIGKILL);

  const Program consumer({example("consumer"), domain.name()});
  EXPECT_EQ(consumer.wait(), 0) << consumer.errors();
  EXPECT_EQ(consumer.output(), lines_for(8));
}

}  // namespace
}  // namespace tensorlease::test
