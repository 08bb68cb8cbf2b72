// SPDX-License-Identifier: Apache-2.0
// Tests GPU tensors as the values of a cache.
#include "on_gpu.hpp"

namespace tensorlease::test {
namespace {

using CachedOnGpu = OnGpu;

TEST_F(CachedOnGpu, ValuesCountAgainstTheCapacityAndOutliveEviction) {
  const Cache cache = domain.cache("c", {.capacity = 2 * bytes + 4 * kib, .temporary = true});
  cache.put(0, {{"t", pooled(10)}});
  const Tensor kept = cache.get(0).value().at("t");
  for (const int key : {1, 2, 3}) cache.put(key, {{"t", pooled(10 + key)}});
  EXPECT_EQ(cache.stats().device_held, (Usage{2, 2 * bytes}));
  EXPECT_FALSE(cache.contains(0));
  EXPECT_TRUE(holds(kept, 10) && holds(cache.get(3).value().at("t"), 13));
}

TEST_F(CachedOnGpu, AValueThatEndedWithItsProducerIsComputedAgain) {
  const Cache cache = domain.cache("c", {.temporary = true});
  Child producer = start([](Parent& parent) {
    const Side side(parent);
    const Cache shared = side.domain.cache("c");
    shared.put("pooled", {{"t", side.pooled(1)}});
    shared.put("foreign", {{"t", side.shared(allocate<gpu::Memory>(2 * mib), 2)}});
    const Tensor unfinished = side.pooled(0);
    side.stream.synchronize();
    const gpu::Gate gate(side.stream.get());
    shared.put("unfinished", {{"t", side.fill(unfinished, 3)}});
    parent.post_and_linger();
  });
  producer.await();
  EXPECT_TRUE(cache.get("foreign") && cache.get("unfinished"));
  producer.kill();

  const auto ask = [&](const char* key) {
    return cache.get_or_compute(key, [this] { return Message{{"t", pooled(4)}}; }).at("t");
  };
  EXPECT_TRUE(holds(ask("pooled"), 1));
  EXPECT_TRUE(holds(ask("foreign"), 4));
  EXPECT_TRUE(holds(ask("unfinished"), 4));
}

}  // namespace
}  // namespace tensorlease::test
