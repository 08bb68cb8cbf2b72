// SPDX-License-Identifier: Apache-2.0
// Tests GPU tensors in topics and the catalog.
#include "on_gpu.hpp"

namespace tensorlease::test {
namespace {

using Pipelines = OnGpu;

TEST_F(Pipelines, EverySubscriberStartsAfterASlowWriter) {
  const auto subscribe = [](Parent& parent) {
    const Side side(parent);
    const Tensor tensor = next(side.domain.topic("t").subscribe()).at("t");
    EXPECT_FALSE(cuda::wait(tensor, 0s));
    parent.post();
    EXPECT_TRUE(side.holds(tensor, 1));
  };
  std::array subscribers{start(subscribe), start(subscribe)};
  const Topic topic = domain.topic("t");
  ASSERT_TRUE(topic.wait_for_subscribers(subscribers.size(), wait_limit));
  warm_up();
  gpu::Gate gate(stream.get());
  put(topic, {{"t", pooled(1)}});
  for (Child& subscriber : subscribers) subscriber.await();
  gate.open();
  for (Child& subscriber : subscribers) subscriber.join();
  domain.check_no_leaks(wait_limit);
}

TEST_F(Pipelines, ACatalogEntryOutlivesItsPublisherAndItsReplacement) {
  Child publisher = start([](Parent& parent) {
    const Side side(parent);
    const Tensor tensor = side.pooled(1);
    side.domain.catalog().publish("w", {{"gpu", tensor}, {"host", filled(side.domain, 8, 7)}});
    EXPECT_TRUE(cuda::wait(tensor, wait_limit));
    parent.post_and_linger();
  });
  publisher.await();
  publisher.kill();
  ASSERT_TRUE(eventually([&] { return domain.stats().members.size() == 1; }));
  cuda::collect(domain);
  EXPECT_EQ(domain.stats().catalog.at(0).device_held, (Usage{1, bytes}));

  const Catalog catalog = domain.catalog();
  std::optional<Catalog::Entry> old = catalog.get("w");
  catalog.publish("w", {{"gpu", pooled(2)}});
  EXPECT_TRUE(is_filled(old.value().message.at("host"), 7));
  EXPECT_TRUE(holds(old.value().message.at("gpu"), 1));
  EXPECT_TRUE(holds(catalog.get("w").value().message.at("gpu"), 2));
  old.reset();
  catalog.remove("w");
  domain.check_no_leaks(wait_limit);
}

}  // namespace
}  // namespace tensorlease::test
