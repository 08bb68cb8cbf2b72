// SPDX-License-Identifier: Apache-2.0
// Tests the repair of a queue that has far more cells than its domain has storages.
#include "queue/ring.hpp"

#include <sys/mman.h>

#include "queue/queue_state.hpp"
#include "support/in_domain.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::test {
namespace {

using namespace detail;

// The member has no server thread, so only the test repairs anything.
struct LargeQueue : ::testing::Test {
  static constexpr std::size_t capacity = 8192;

  LargeQueue() { state->member().set_owner(state); }

  // Leaves the next cell stamped by a dead sender, and holding a storage of `most` bytes.
  void leave_dead_sender(const Ring& ring) {
    Child::fork([&](Parent&) {
      const Storage storage = member.allocate(most);
      Ring::Claim claim;
      ASSERT_EQ(ring.claim_to_write(member.self(), claim), Ring::Outcome::claimed);
      add_hold(member.context(), storage.id().slot, claim.holder);
    }).join();
  }

  std::shared_ptr<DomainState> state = std::make_shared<DomainState>(
      Address(unique_name()),
      Region::create_file({.backing = Backing::memfd, .capacity = small_capacity}),
      make_socket_pair(), true, wait_limit);
  Member& member = state->member();
  Domain domain = DomainState::handle_to(state);
};

TEST_F(LargeQueue, LosesTheHoldsOfADeadSenderInTheMiddleOfItsBacklog) {
  for (const std::size_t size : {capacity, Queue::unbounded}) {
    const OpenObject object = open_queue(member, "q", {.capacity = size, .temporary = true});
    const Queue queue = domain.queue("q");
    for (int sent = 0; sent < 1000; ++sent) put(queue, {});
    leave_dead_sender(Ring(member.region(), object.id));
    put(queue, numbered(domain, 7));

    domain.trim();
    EXPECT_EQ(domain.stats().held, (Usage{1, 8})) << size;
    for (int sent = 0; sent < 1000; ++sent) next(queue);
    EXPECT_EQ(number_of(next(queue)), 7);
  }
}

TEST_F(LargeQueue, IsRepairedWithoutReadingItsIdleCells) {
  const OpenObject object = open_queue(member, "q", {.capacity = capacity});
  const Ring ring(member.region(), object.id);
  leave_dead_sender(ring);
  Child::fork([&](Parent&) {
    const std::size_t idle = capacity * sizeof(Cell) - page_size();
    checked(mprotect(object.control.data() + page_size(), idle, PROT_NONE), "mprotect");
    ring.repair_all(member.self());
  }).join();
  EXPECT_EQ(domain.stats().held, Usage{});
}

}  // namespace
}  // namespace tensorlease::test
