// SPDX-License-Identifier: Apache-2.0
// Tests what a message carries, and that its tensors arrive as the same storages that were sent.
#include <sys/mman.h>

#include <numeric>
#include <random>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

struct Messages : InDomain {
  // Starts an unrelated process that moves each message from the queue `from` to the queue `to`.
  [[nodiscard]] Child start_relay(const std::string& from, const std::string& to) const {
    const auto relay = [](Parent& parent) {
      const Domain joined = Domain::join(parent.arg(0));
      while (true) put(joined.queue(parent.arg(2)), next(joined.queue(parent.arg(1))));
    };
    return Child::exec(relay, {domain.name(), from, to});
  }

  Queue out = domain.queue("out");
  Queue back = domain.queue("back");
};
using NoCopy = Messages;

TEST_F(Messages, ThatDifferFromTheLastInOneThingArriveAsSent) {
  const Storage a = domain.allocate(256);
  const Storage b = domain.allocate(256);
  const Tensor first(a, int32, {2, 2});
  const Message usual{{"x", first}, {"y", Tensor(b, int32, {2, 2})}};
  for (const Message& variant : {Message{{"x", first}, {"z", Tensor(b, int32, {2, 2})}},
                                 Message{{"x", first}, {"y", Tensor(a, int32, {2, 2})}},
                                 Message{{"x", first}, {"y", Tensor(b, float32, {2, 2})}},
                                 Message{{"x", first}, {"y", Tensor(b, int32, {2, 3})}},
                                 Message{{"x", first}, {"y", Tensor(b, int32, {2, 2}, {1, 2})}},
                                 Message{{"x", first}, {"y", Tensor(b, int32, {2, 2}, {}, 4)}},
                                 Message{{"x", first}}, Message{}}) {
    for (const Message* sent : {&usual, &variant, &variant, &usual}) {
      put(out, *sent);
      const Message received = next(out);
      ASSERT_EQ(received.size(), sent->size());
      for (const auto& [name, tensor] : *sent) {
        const Tensor& got = received.at(name);
        EXPECT_TRUE(got.data() == tensor.data() && got.dtype() == tensor.dtype() &&
                    got.shape() == tensor.shape() && got.strides() == tensor.strides());
      }
    }
  }
}

TEST_F(NoCopy, SenderAndReceiverSeeEachOthersWrites) {
  const Tensor tensor = filled(domain, mib, 1);
  put(out, {{"t", tensor}});
  const auto receive = [](Parent& parent) {
    const Tensor received = next(Domain::join(parent.arg(0)).queue("out")).at("t");
    parent.ask(std::to_string(received.storage().id().slot) + "/" +
               std::to_string(received.storage().id().generation));
    EXPECT_TRUE(is_filled(received, 2));
    std::memset(received.data(), 3, received.nbytes());
  };
  auto receiver = Child::exec(receive, {domain.name()});
  const StorageId id = tensor.storage().id();
  EXPECT_EQ(receiver.await(), std::to_string(id.slot) + "/" + std::to_string(id.generation));
  std::memset(tensor.data(), 2, mib);
  receiver.post();
  receiver.join();
  EXPECT_TRUE(is_filled(tensor, 3));
}

TEST_F(NoCopy, SendingTouchesNoElement) {
  const Tensor tensor = filled(domain, mib, 7);
  const std::uint64_t committed = domain.stats().committed_bytes;
  Child::fork([&](Parent&) {
    checked(::mprotect(tensor.data(), mib, PROT_NONE), "mprotect");
    put(out, {{"t", tensor}});
    put(back, {{"t", redeem(domain.ticket(next(out).at("t")))}});
  }).join();
  EXPECT_EQ(next(back).at("t").data(), tensor.data());
  EXPECT_LT(domain.stats().committed_bytes, committed + mib);
}

TEST_F(NoCopy, AStorageReceivedTwiceIsOneStorage) {
  const Tensor tensor = filled(domain, 64, 7);
  put(out, {{"all", tensor}, {"floats", tensor.view(float32).slice(0, 2, 4)}});
  put(out, {{"all", tensor}});
  const auto receive = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    std::optional<Message> first = next(joined.queue("out"));
    const Tensor second = next(joined.queue("out")).at("all");
    EXPECT_EQ(first->at("all").storage(), second.storage());
    EXPECT_EQ(first->at("floats").data(), second.storage().data() + 8);
    EXPECT_EQ(redeem(parent.arg(1)).storage(), second.storage());
    first.reset();
    for (const MemberStats& member : joined.stats().members) EXPECT_EQ(member.held, (Usage{1, 64}));
  };
  Child::exec(receive, {domain.name(), domain.ticket(tensor)}).join();
}

TEST_F(NoCopy, AStorageThatIsSentOnAndReturnsIsTheSameStorage) {
  const auto first = start_relay("out", "middle");
  const auto second = start_relay("middle", "back");
  const Tensor kept = filled(domain, 64, 1);
  Tensor dropped = filled(domain, 64, 2);
  const StorageId dropped_id = dropped.storage().id();
  put(out, {{"kept", kept}, {"dropped", std::exchange(dropped, {})}});

  const Message returned = next(back);
  EXPECT_EQ(returned.at("kept").storage(), kept.storage());
  EXPECT_EQ(returned.at("dropped").storage().id(), dropped_id);
  const Tensor newer = filled(domain, 64, 3);
  EXPECT_TRUE(is_filled(returned.at("dropped"), 2));
}

TEST_F(Messages, KeepTheirNamesInOrder) {
  const std::vector<std::string> names{"z", "", std::string("a\0b", 3), "\xFF\xFE",
                                       std::string(5000, 'n')};
  Message message;
  for (const std::string& name : names) message.add(name, filled(domain, name.size() + 1, 1));
  put(out, message);

  const Message received = next(out);
  std::vector<std::string> arrived;
  for (const auto& [name, tensor] : received) {
    arrived.push_back(name);
    EXPECT_EQ(received.find(name), &tensor);
    EXPECT_EQ(tensor.nbytes(), name.size() + 1);
  }
  EXPECT_EQ(arrived, names);
  EXPECT_EQ(received.find("a"), nullptr);
}

TEST_F(Messages, MayBeEmpty) {
  put(out, {});
  const Message message = next(out);
  EXPECT_EQ(message.size(), 0U);
  EXPECT_EQ(message.payload(), "");
}

TEST_F(Messages, CarryAnyNumberOfTensors) {
  const auto relay = start_relay("out", "back");
  std::vector<std::int64_t> counts(40);
  std::iota(counts.begin(), counts.end(), 1);
  counts.push_back(5000);
  for (const std::int64_t count : counts) {
    {
      Message message;
      for (std::int64_t n = 0; n < count; ++n)
        message.add(std::to_string(n), domain.copy(&n, {}, int64));
      put(out, message);
    }
    std::int64_t n = 0;
    for (const auto& [name, tensor] : next(back)) {
      ASSERT_EQ(name, std::to_string(n));
      ASSERT_EQ(*tensor.data<std::int64_t>(), n++);
    }
    EXPECT_EQ(n, count);
  }
  EXPECT_TRUE(eventually([&] { return domain.stats().held == Usage{}; }));
}

TEST_F(Messages, CarryAPayloadOfAnySize) {
  const auto relay = start_relay("out", "back");
  std::string bytes(4 * kib + 1, '\0');
  std::mt19937 random(1);
  for (char& byte : bytes) byte = static_cast<char>(random());
  const Tensor tensor = filled(domain, 64, 7);
  // Every small size is tried, to cross the point at which a message stops fitting in a cell.
  for (std::size_t size = 0; size < 32 * mib; size = size < 1100 ? size + 1 : 5 * size) {
    while (bytes.size() < size) bytes += bytes;
    put(out, {{{"t", tensor}}, bytes.substr(0, size)});
    const Message message = next(back);
    ASSERT_TRUE(message.payload() == std::string_view(bytes).substr(0, size)) << size;
    ASSERT_EQ(message.at("t").storage(), tensor.storage());
  }
  EXPECT_TRUE(eventually([&] { return domain.stats().held == Usage{1, 64}; }));
}

TEST_F(Messages, ALargePayloadIsAValueLikeAnyOther) {
  const std::string large(mib, 'x');
  put(out, {{}, large});
  Message received = next(out);
  const Message copy = received;
  received.set_payload("small");
  EXPECT_EQ(received.payload(), "small");
  put(out, {{}, std::string(mib, 'y')});
  EXPECT_TRUE(copy.payload() == large);

  const Queue elsewhere = Domain::open(unique_name()).queue("q");
  put(elsewhere, copy);
  EXPECT_TRUE(next(elsewhere).payload() == large);
}

TEST_F(Messages, ABadOneIsRefusedWhole) {
  const Tensor tensor = filled(domain, 64, 1);
  const Tensor foreign = filled(Domain::open(unique_name()), 64, 1);
  EXPECT_ERROR(Message().add("nothing", Tensor()), InvalidArgument, "nothing");
  EXPECT_ERROR(put(out, {{"twice", tensor}, {"b", tensor}, {"twice", tensor}}), InvalidArgument,
               "twice");
  EXPECT_ERROR(put(out, {{"a", filled(domain, 1, 1)}, {"alien", foreign}}), InvalidArgument,
               "alien", "domain");
  Message many;
  for (int n = 0; n <= 300; ++n) many.add("name" + std::to_string(n % 300), tensor);
  EXPECT_ERROR(put(out, many), InvalidArgument, "name0");
  EXPECT_FALSE(out.try_receive());
  EXPECT_EQ(domain.stats().held, (Usage{1, 64}));
}

TEST_F(Messages, AMissingNameIsAnErrorThatListsTheOthers) {
  const Message message{{"images", filled(domain, 1, 1)}, {"labels", filled(domain, 1, 1)}};
  EXPECT_ERROR(message.at("masks"), InvalidArgument, "masks", "images", "labels");
}

}  // namespace
}  // namespace tensorlease::test
