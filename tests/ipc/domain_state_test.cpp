// SPDX-License-Identifier: Apache-2.0
// Tests how a thread that keeps a domain open learns that every other handle is gone.
#include "tensorlease/ipc/domain_state.hpp"

#include <thread>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using detail::DomainState;

// Only the handles order the two threads, so ThreadSanitizer reports a check that does not acquire.
TEST(LastHandle, SeesWhatAThreadDidBeforeItDroppedItsOwn) {
  auto state = DomainState::owner_of(DomainState::of(Domain::open(unique_name())).member());
  auto other = state;
  EXPECT_FALSE(DomainState::is_last(state));
  EXPECT_FALSE(DomainState::unlist_if_last(state));

  std::int64_t written = 0;
  const std::jthread thread([&written, handle = std::move(other)]() mutable {
    written = 1;
    handle.reset();
  });
  ASSERT_TRUE(eventually([&] { return DomainState::is_last(state); }));
  EXPECT_EQ(written, 1);

  EXPECT_TRUE(DomainState::unlist_if_last(state));
  EXPECT_EQ(DomainState::find(state->id()), nullptr);
}

}  // namespace
}  // namespace tensorlease::test
