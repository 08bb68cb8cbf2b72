// SPDX-License-Identifier: Apache-2.0
// Tests the layout planner: compaction, the two aliasing rules, and packing.
#include "tensorlease/core/layout_planner.hpp"

#include <numeric>
#include <random>
#include <set>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using detail::Aliasing;
using detail::Compaction;
using detail::CopyPlan;
using detail::dims;
using Sizes = std::vector<std::int64_t>;

// A view of int32 elements that owns its shape and strides. The offset counts elements.
struct View {
  std::uint64_t storage;
  std::int64_t offset;
  Sizes shape;
  Sizes strides;
  bool operator==(const View&) const = default;

  // Returns the index in the storage of each element, in row-major order.
  [[nodiscard]] Sizes indices() const {
    Sizes found{offset};
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      Sizes next;
      for (const std::int64_t index : found) {
        for (std::int64_t at = 0; at < shape[dim]; ++at) next.push_back(index + at * strides[dim]);
      }
      found = std::move(next);
    }
    return found;
  }
};

CopyPlan plan_of(const std::vector<View>& views, detail::LayoutOptions options) {
  std::vector<detail::SourceView> sources;
  sources.reserve(views.size());
  for (const View& view : views) {
    sources.push_back({view.storage, view.offset * 4, int32, view.shape, view.strides});
  }
  return detail::plan_layout(sources, options);
}

// Returns each run as its beginning, its end and whether it is compacted.
std::vector<Sizes> runs_of(const CopyPlan& plan) {
  std::vector<Sizes> runs;
  runs.reserve(plan.runs.size());
  for (const auto& run : plan.runs) runs.push_back({run.begin, run.end, run.is_compacted ? 1 : 0});
  return runs;
}

constexpr std::int64_t storage_elements = 1000;

View random_view(std::mt19937& random) {
  const auto between = [&](std::int64_t low, std::int64_t high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  View view{random() % 3, between(300, 700), {}, {}};
  for (std::int64_t left = between(0, 3); left > 0; --left) {
    view.shape.push_back(between(0, 15) == 0 ? 0 : between(1, 5));
    view.strides.push_back(between(0, 1) == 0 ? between(-2, 2) : between(-24, 24));
  }
  return view;
}

TEST(Compaction, KeepsTheMemoryOrderAndStoresABroadcastDimensionOnce) {
  const Compaction plan(int32, {2, 7, 3, 1}, {2, 0, -100, 55});
  EXPECT_EQ(dims(plan.strides), Dims({1, 0, 2, 55}));
  EXPECT_EQ(plan.bytes, 24U);
  EXPECT_FALSE(plan.is_dense);
  EXPECT_EQ(dims(detail::memory_order({2, 0, -100, 2})), Dims({2, 0, 3, 1}));
}

TEST(Compaction, ReadsADenseViewInPlace) {
  const std::array<std::byte, 24> data{};
  std::string buffer;
  const std::string_view bytes = Compaction(int32, {2, 3}, {1, 2}).gather(data.data(), buffer);
  EXPECT_EQ(static_cast<const void*>(bytes.data()), data.data());
  EXPECT_EQ(bytes.size(), data.size());
}

TEST(Compaction, CountsBitsAndRefusesAnOverflow) {
  EXPECT_EQ(Compaction(float4_e2m1fn, {3}, {2}).bytes, 2U);
  EXPECT_EQ(Compaction(int32, {3, 0}, {9, 1}).bytes, 0U);
  EXPECT_THROW(Compaction(int64, {std::int64_t{1} << 60}, {1}), InvalidArgument);
}

TEST(Compaction, KeepsEveryElementOfARandomView) {
  std::vector<std::int32_t> data(storage_elements);
  std::iota(data.begin(), data.end(), 0);
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must be repeatable
  for (int round = 0; round < 2000; ++round) {
    const View view = random_view(random);
    const Compaction plan(int32, view.shape, view.strides);
    std::string buffer;
    const std::string_view bytes =
        plan.gather(reinterpret_cast<const std::byte*>(&data[view.offset]), buffer);
    const Sizes indices =
        View{0, 0, view.shape, {plan.strides.begin(), plan.strides.end()}}.indices();
    ASSERT_EQ(std::set(indices.begin(), indices.end()).size() * 4, bytes.size()) << round;
    Sizes copied;
    for (const std::int64_t index : indices) {
      std::int32_t value = 0;
      bytes.copy(reinterpret_cast<char*>(&value), 4, index * 4);
      copied.push_back(value);
    }
    ASSERT_EQ(copied, view.indices()) << round;
  }
}

TEST(PlanLayout, JoinsOnlyViewsThatOverlapOrTouch) {
  const CopyPlan plan = plan_of({{0, 30, {5}, {1}},
                                 {0, 20, {10}, {1}},
                                 {0, 36, {4}, {1}},
                                 {1, 20, {1}, {1}},
                                 {0, 0, {0}, {1}}},
                                {Aliasing::touching_views, 64});
  EXPECT_EQ(runs_of(plan), (std::vector<Sizes>{{64, 140, 0}, {128, 160, 0}, {64, 84, 0}}));
  EXPECT_EQ(plan.run_of_view, (std::vector<std::size_t>{0, 0, 1, 2, CopyPlan::no_run}));
}

TEST(PlanLayout, CompactsAViewThatIsMostlyGapsUnlessItIsSmallOrWithinARun) {
  const View column{0, 0, {10}, {10}};
  const View whole{0, 0, {100}, {1}};
  const View half_gaps{0, 0, {10}, {2}};
  const detail::LayoutOptions options{Aliasing::touching_views};
  EXPECT_EQ(runs_of(plan_of({column, column}, options)), (std::vector<Sizes>{{0, 364, 1}}));
  EXPECT_EQ(runs_of(plan_of({column, whole}, options)), (std::vector<Sizes>{{0, 400, 0}}));
  EXPECT_EQ(runs_of(plan_of({half_gaps}, options)), (std::vector<Sizes>{{0, 76, 0}}));
  EXPECT_EQ(runs_of(plan_of({column}, {Aliasing::touching_views, 1, 364})),
            (std::vector<Sizes>{{0, 364, 0}}));
}

TEST(PlanLayout, KeepsAWholeStorageTogetherAndCompactsOnlyItsSingleView) {
  const View gaps{0, 1, {10}, {2}};
  const detail::LayoutOptions options{Aliasing::whole_storage};
  EXPECT_EQ(runs_of(plan_of({gaps}, options)), (std::vector<Sizes>{{4, 80, 1}}));
  const CopyPlan plan = plan_of({gaps, {0, 90, {2}, {1}}}, options);
  EXPECT_EQ(runs_of(plan), (std::vector<Sizes>{{4, 368, 0}}));
  EXPECT_EQ(plan.runs[0].view, 1U);

  const Sizes one{1};
  const std::vector<detail::SourceView> mixed{{0, 11, uint8, one, one}, {0, 16, int64, one, one}};
  EXPECT_EQ(runs_of(detail::plan_layout(mixed, options)), (std::vector<Sizes>{{8, 24, 0}}));
}

void check_plan(const std::vector<View>& views, detail::LayoutOptions options) {
  const CopyPlan plan = plan_of(views, options);
  for (std::size_t a = 0; a < views.size(); ++a) {
    const Sizes indices = views[a].indices();
    ASSERT_EQ(plan.run_of_view[a] == CopyPlan::no_run, indices.empty());
    if (indices.empty()) continue;
    const detail::Run& run = plan.runs.at(plan.run_of_view[a]);
    ASSERT_EQ(run.storage, views[a].storage);
    ASSERT_LE(run.begin, std::ranges::min(indices) * 4);
    ASSERT_GE(run.end, std::ranges::max(indices) * 4 + 4);
    ASSERT_EQ(run.end, std::ranges::max(views[run.view].indices()) * 4 + 4);
    ASSERT_TRUE(run.is_compacted ? views[run.view] == views[a]
                                 : run.begin % options.alignment == 0);

    for (std::size_t b = 0; b < a; ++b) {
      const Sizes others = views[b].indices();
      if (others.empty() || views[a].storage != views[b].storage) continue;
      const bool overlaps = std::ranges::find_first_of(indices, others) != indices.end();
      const bool keeps_gaps = !run.is_compacted && !plan.runs[plan.run_of_view[b]].is_compacted;
      if (options.aliasing == Aliasing::whole_storage || views[a] == views[b] ||
          (overlaps && keeps_gaps)) {
        ASSERT_EQ(plan.run_of_view[a], plan.run_of_view[b]);
      }
    }
  }
}

TEST(PlanLayout, CoversRandomViewsAndKeepsTheirAliasing) {
  std::mt19937 random(2);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must be repeatable
  for (int round = 0; round < 2000 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    std::vector<View> views{random_view(random)};
    for (auto left = random() % 12; left > 0; --left) {
      views.push_back(random() % 5 == 0 ? View(views.back()) : random_view(random));
    }
    check_plan(views, {Aliasing::touching_views, 64, 32});
    check_plan(views, {Aliasing::whole_storage});
  }
}

using Packing = InDomain;

TEST_F(Packing, KeepsRandomItemsAlignedInPacksOfLimitedSize) {
  const auto allocate = [&](std::size_t size) { return domain.allocate(size); };
  detail::Packer<128, 1024, decltype(allocate)> packer(allocate);
  std::mt19937 random(3);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must be repeatable
  std::vector<std::pair<std::string, detail::PackPosition>> items;
  for (int number = 0; number < 500; ++number) {
    const std::string item(random() % 129, static_cast<char>(number));
    const std::size_t alignment = std::size_t{1} << random() % 7;
    const detail::PackPosition position = packer.add(item, alignment);
    ASSERT_EQ(position.offset % alignment, 0U);
    ASSERT_EQ(std::string_view(packer.data(position), item.size()), item);
    items.emplace_back(item, position);
  }
  const std::span<const Storage> packs = packer.finish();
  for (const Storage& pack : packs) {
    EXPECT_LE(pack.size(), 1024U);
    EXPECT_TRUE(pack.size() > 1024 - 128 || pack == packs.back());
  }
  for (const auto& [item, position] : items) {
    ASSERT_LE(position.offset + item.size(), packs[position.pack].size());
    EXPECT_EQ(std::string_view(packer.data(position), item.size()), item);
  }
}

TEST_F(Packing, AllocatesOnlyForItemsAndGivesEmptyOnesAnAddress) {
  const auto allocate = [&](std::size_t size) { return domain.allocate(size); };
  detail::Packer<128, 1024, decltype(allocate)> packer(allocate);
  EXPECT_TRUE(packer.finish().empty());
  packer.add({}, 64);
  ASSERT_EQ(packer.finish().size(), 1U);
  EXPECT_EQ(packer.finish()[0].size(), 1U);
}

}  // namespace
}  // namespace tensorlease::test
