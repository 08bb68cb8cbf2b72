// SPDX-License-Identifier: Apache-2.0
// Tests that a ticket carries one hold, once, for as long as its scope lasts.
#include <future>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using Tickets = InSmallDomain;
using Scopes = InSmallDomain;

TEST_F(Tickets, CarryAViewToAProcessThatIsNoMemberYet) {
  const Tensor tensor = domain.zeros({4, 6}, float32);
  const std::string ticket = domain.ticket(tensor.slice(1, 1, 6, 2).transpose(0, 1));
  EXPECT_LT(ticket.size(), 200U);
  const auto write = [](Parent& parent) {
    const Tensor view = redeem(parent.arg(0));
    EXPECT_EQ(view.shape(), Dims({3, 4}));
    EXPECT_EQ(view.strides(), Dims({2, 6}));
    *view.data<float>() = 2.5F;
  };
  Child::exec(write, {ticket}).join();
  EXPECT_EQ(tensor.data<float>()[1], 2.5F);
}

TEST_F(Tickets, OutliveTheProcessThatIssuedThem) {
  const auto issue = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    parent.post_and_linger(joined.ticket(filled(joined, most, 7)));
  };
  const std::string ticket = Child::exec(issue, {domain.name()}).await();
  scribble(domain);
  EXPECT_TRUE(is_filled(redeem(ticket), 7));
  EXPECT_TRUE(fits(domain, most));
}

TEST_F(Tickets, AreRedeemedOnce) {
  const Tensor tensor = filled(domain, 64, 7);
  const std::string ticket = domain.ticket(tensor);
  EXPECT_EQ(redeem(ticket).storage(), tensor.storage());
  EXPECT_ERROR(redeem(ticket), TicketError, "redeemed");
  // A redeemed ticket also cannot take the hold of a newer ticket for the same storage.
  const std::string newer = domain.ticket(tensor);
  EXPECT_ERROR(redeem(ticket), TicketError);
  EXPECT_EQ(redeem(newer).storage(), tensor.storage());
}

TEST_F(Tickets, AUsedOneNeverYieldsAnotherTensorsBytes) {
  const std::string used = domain.ticket(filled(domain, most, 1));
  EXPECT_TRUE(is_filled(redeem(used), 1));
  const std::string fresh = domain.ticket(filled(domain, most, 2));
  EXPECT_ERROR(redeem(used), TicketError);
  EXPECT_TRUE(is_filled(redeem(fresh), 2));
}

TEST_F(Tickets, ThousandsMayHoldOneStorage) {
  std::vector<std::string> tickets(3000);
  {
    const Tensor tensor = filled(domain, most, 7);
    for (std::string& ticket : tickets) ticket = domain.ticket(tensor.slice(0, 0, 8));
  }
  for (const std::string& ticket : tickets) {
    if (&ticket == &tickets.back()) scribble(domain);
    ASSERT_TRUE(is_filled(redeem(ticket), 7));
  }
  EXPECT_TRUE(fits(domain, most));
}

TEST_F(Tickets, OneOfSeveralRacingRedeemersWins) {
  const auto race = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    const auto attempt = [&] {
      std::string won;
      for (std::size_t n = 1; n <= 500; ++n) {
        won += throws<TicketError>([&] { EXPECT_TRUE(is_filled(redeem(parent.arg(n)), 7)); }) ? '0'
                                                                                              : '1';
      }
      return won;
    };
    parent.ask();
    auto thread = std::async(std::launch::async, attempt);
    parent.post(attempt());
    parent.post(thread.get());
  };
  std::vector<std::string> args{domain.name()};
  while (args.size() <= 500) args.push_back(domain.ticket(filled(domain, 64, 7)));
  std::vector<Child> racers;
  while (racers.size() < 3) racers.push_back(Child::exec(race, args));
  for (Child& racer : racers) racer.await();
  for (Child& racer : racers) racer.post();
  std::vector<int> winners(500);
  for (Child& racer : racers) {
    for (const std::string& won : {racer.await(), racer.await()}) {
      for (std::size_t n = 0; n < won.size(); ++n) winners[n] += won[n] - '0';
    }
    racer.join();
  }
  EXPECT_EQ(winners, std::vector<int>(500, 1));
  EXPECT_EQ(domain.stats().held, Usage{});
}

TEST_F(Tickets, ADamagedOneIsRefusedAndSpoilsNothing) {
  const std::string ticket = domain.ticket(filled(domain, 64, 7).reshape({8, 8}));
  for (std::size_t length = 0; length < ticket.size(); ++length) {
    EXPECT_ERROR(redeem(ticket.substr(0, length)), TicketError, "ticket") << length << " bytes";
  }
  for (std::size_t bit = 0; bit < 8 * ticket.size(); ++bit) {
    std::string flipped = ticket;
    flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << bit % 8));
    EXPECT_ERROR(redeem(flipped), TicketError, "ticket") << "bit " << bit;
  }
  EXPECT_ERROR(redeem(ticket + '\0'), TicketError);
  EXPECT_ERROR(redeem(std::string(mib, '\xFF')), TicketError);
  EXPECT_TRUE(is_filled(redeem(ticket), 7));
}

TEST_F(Tickets, OneFromAnEndedDomainCreatesNothingAndFitsNoSuccessor) {
  const std::string name = unique_name();
  const auto issue = [](const Domain& from) { return from.ticket(filled(from, 64, 7)); };
  const std::string old = issue(Domain::open(name));
  EXPECT_ERROR(redeem(old), TicketError, name);
  EXPECT_ERROR(Domain::join(name), DomainError);

  const Domain successor = Domain::open(name);
  const std::string twin = issue(successor);
  EXPECT_ERROR(redeem(old), TicketError, name);
  Child::exec([](Parent& parent) { EXPECT_ERROR(redeem(parent.arg(0)), TicketError); }, {old})
      .join();
  EXPECT_TRUE(is_filled(redeem(twin), 7));
}

TEST_F(Tickets, ATimeoutLeavesOneValid) {
  auto issuer = Child::exec([](Parent& parent) {
    const Domain own = Domain::open(unique_name());
    parent.post_and_linger(own.ticket(filled(own, 64, 7)));
  });
  const std::string ticket = issuer.await();
  issuer.stop();
  EXPECT_TRUE(lasts(50ms, [&] { EXPECT_ERROR(redeem(ticket, 50ms), TimeoutError); }));
  issuer.resume();
  const Tensor tensor = redeem(ticket);
  issuer.kill();
  EXPECT_TRUE(is_filled(tensor, 7));
}

TEST_F(Tickets, AreIssuedOnlyForTheDomainsOwnTensorsAndScopes) {
  const Domain other = Domain::open(unique_name());
  EXPECT_ERROR(domain.ticket(filled(other, 1, 1)), InvalidArgument, "domain");
  EXPECT_ERROR(domain.ticket(filled(domain, 1, 1), other.scope("s")), InvalidArgument, "domain");
}

TEST_F(Scopes, DroppingTheLastHandleRevokesUnredeemedTickets) {
  std::optional<Scope> scope = domain.scope("s");
  std::optional<Scope> again = domain.scope("s");
  const std::string unread = domain.ticket(filled(domain, most, 1), *scope);
  const std::string read = domain.ticket(filled(domain, mib, 2), *scope);
  const std::string unscoped = domain.ticket(filled(domain, 64, 3));
  scope.reset();
  const Tensor redeemed = redeem(read);
  EXPECT_FALSE(fits(domain, most));

  again.reset();
  EXPECT_ERROR(redeem(unread), TicketError, "revoked");
  EXPECT_TRUE(fits(domain, most));
  scribble(domain);
  EXPECT_TRUE(is_filled(redeemed, 2));
  EXPECT_TRUE(is_filled(redeem(unscoped), 3));
}

TEST_F(Scopes, TheDeathOfTheLastMemberRevokesUnredeemedTickets) {
  const auto issue = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    const Scope scope = joined.scope("s");
    const std::string ticket = joined.ticket(filled(joined, std::stoul(parent.arg(1)), 7), scope);
    parent.post_and_linger(ticket);
  };
  auto first = Child::exec(issue, {domain.name(), std::to_string(most)});
  auto second = Child::exec(issue, {domain.name(), "64"});
  const std::string ticket = first.await();
  second.await();
  first.kill();
  EXPECT_FALSE(fits(domain, most));
  second.kill();
  EXPECT_TRUE(eventually(1s, [&] { return fits(domain, most); }));
  EXPECT_ERROR(redeem(ticket), TicketError, "revoked");
  EXPECT_EQ(domain.stats().held, Usage{});
}

TEST_F(Scopes, AForkedChildKeepsOneOpen) {
  std::optional<Scope> scope = domain.scope("s");
  const std::string ticket = domain.ticket(filled(domain, most, 7), *scope);
  const auto child = Child::fork([](Parent& parent) { parent.post_and_linger(); });
  scope.reset();
  scribble(domain);
  EXPECT_TRUE(is_filled(redeem(ticket), 7));
}

TEST_F(Scopes, ReusingANameRevivesNoTicket) {
  const Tensor tensor = filled(domain, 64, 7);
  for (int round = 0; round < 5000; ++round) {
    const std::string ticket = domain.ticket(tensor, domain.scope("s"));
    const Scope successor = domain.scope("s");
    ASSERT_TRUE(throws<TicketError>([&] { static_cast<void>(redeem(ticket)); })) << round;
  }
}

TEST_F(Scopes, ANameIs1To200BytesAndNoQueuesConcern) {
  const std::string longest(200, 'x');
  const Queue queue = domain.queue(longest);
  const Scope scope = domain.scope(longest);
  const std::string ticket = domain.ticket(filled(domain, 64, 7), scope);
  EXPECT_EQ(scope.name(), longest);
  EXPECT_TRUE(domain.remove_queue(longest));
  EXPECT_FALSE(domain.remove_queue(longest));
  EXPECT_TRUE(is_filled(redeem(ticket), 7));
  EXPECT_ERROR(domain.scope(""), InvalidArgument);
  EXPECT_ERROR(domain.scope(longest + "x"), InvalidArgument, "201", "200");
}

}  // namespace
}  // namespace tensorlease::test
