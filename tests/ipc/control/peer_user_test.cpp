// SPDX-License-Identifier: Apache-2.0
// Tests that two users whose ids look alike are told apart, and that one user's processes connect.
#include <grp.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/in_domain.hpp"
#include "support/sandbox.hpp"
#include "tensorlease/core/layout.hpp"
#include "tensorlease/ipc/address.hpp"
#include "tensorlease/ipc/frame.hpp"

namespace tensorlease::test {
namespace {

using detail::Fd;

constexpr uid_t first_user = 1001;
constexpr uid_t second_user = 1002;

void become(uid_t user) {
  checked(setgroups(0, nullptr), "setgroups");
  checked(setresgid(user, user, user), "setresgid");
  checked(setresuid(user, user, user), "setresuid");
  // Changing the user has reset these two settings.
  prctl(PR_SET_DUMPABLE, 1);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
}

// Runs `body` as `user`, in a user namespace that maps nobody.
Child start_unmapped(uid_t user, const Child::Body& body) {
  return Child::fork([&](Parent& parent) {
    become(user);
    checked(unshare(CLONE_NEWUSER), "unshare");
    body(parent);
  });
}

struct UnmappedUsers : ::testing::Test {
  void SetUp() override {
    if (sanitized && !address_sanitized) GTEST_SKIP() << "it needs threads in a forked child";
    auto probe = Child::fork([](Parent& parent) {
      parent.post(setuid(first_user) == 0 && geteuid() == first_user && unshare(CLONE_NEWUSER) == 0
                      ? "allowed"
                      : "refused");
    });
    const bool allowed = geteuid() == 0 && probe.await() == "allowed";
    if (!allowed) GTEST_SKIP() << "it needs root, and user namespaces for other users";
    checked(chmod(folder.path().c_str(), 0777), "chmod");
  }

  static Child start_owner(const std::string& name) {
    Child owner = start_unmapped(first_user, [&name](Parent& parent) {
      const Domain domain = Domain::open(name, {.capacity = small_capacity});
      put(domain.queue("q"), numbered(domain, 7));
      const Queue kept = domain.queue("q");
      parent.post_and_linger();
    });
    owner.await();
    return owner;
  }

  const ScratchFolder folder;
  const std::string path = folder.path() + "/domain";
};

void await_input(const Fd& socket) {
  pollfd watched{socket.get(), POLLIN, 0};
  ASSERT_EQ(poll(&watched, 1, static_cast<int>(std::chrono::milliseconds(wait_limit).count())), 1);
}

// Asks to join with the descriptors in `proof`, and expects a refusal without descriptors.
void expect_refusal(const Fd& socket, const std::vector<int>& proof, const std::string& words) {
  proto::Request request;
  request.set_layout_version(detail::layout_version);
  request.mutable_join();
  const std::string frame = detail::encode_frame(request);
  std::string_view unsent = frame;
  detail::send_some(socket, unsent, proof);
  await_input(socket);
  std::string bytes;
  std::vector<Fd> fds;
  detail::receive_some(socket, bytes, &fds);
  proto::Reply reply;
  ASSERT_TRUE(detail::decode_frame(bytes, detail::max_reply_size, reply));
  EXPECT_TRUE(mentions(reply.refusal(), {"another user", words}));
  EXPECT_TRUE(fds.empty());
}

TEST_F(UnmappedUsers, OneUsersProcessesMeet) {
  for (const std::string& name : {unique_name(), path}) {
    const Child owner = start_owner(name);
    start_unmapped(first_user, [&name](Parent&) {
      EXPECT_EQ(number_of(next(Domain::join(name).queue("q"))), 7);
    }).join();
  }
}

TEST_F(UnmappedUsers, AreMetByTheSameUserFromOutsideThroughAPath) {
  const Child owner = start_owner(path);
  Child::fork([this](Parent&) {
    become(first_user);
    EXPECT_EQ(number_of(next(Domain::join(path).queue("q"))), 7);
  }).join();
}

TEST_F(UnmappedUsers, AMemberSendsAnotherUserNoDescriptor) {
  for (const std::string& name : {unique_name(), path}) {
    const Child owner = start_owner(name);
    if (name == path) checked(chmod(path.c_str(), 0666), "chmod");
    start_unmapped(second_user, [&name](Parent&) {
      EXPECT_ERROR(Domain::open(name), DomainError, "it refused", "different users");
      expect_refusal(detail::Address(name).connect().socket, {}, "did not prove");
    }).join();
  }
}

TEST_F(UnmappedUsers, ANewcomerRefusesAnotherUsersListenerWhichCannotReuseItsProof) {
  const std::string name = unique_name();
  auto listener = start_unmapped(second_user, [&name](Parent& parent) {
    Fd listening = detail::Address(name).listen();
    parent.post();
    await_input(listening);
    const Fd socket = Fd::from([&] { return accept(listening.get(), nullptr, nullptr); });
    listening = Fd();
    await_input(socket);
    std::string request;
    std::vector<Fd> proof;
    detail::receive_some(socket, request, &proof);
    proto::Reply reply;
    reply.set_layout_version(detail::layout_version);
    const std::string frame = detail::encode_frame(reply);
    std::string_view unsent = frame;
    detail::send_some(socket, unsent, std::array{socket.get()});
    parent.await();
    expect_refusal(detail::Address(name).connect().socket, {proof.at(0).get()}, "did not prove");
  });
  listener.await();
  start_unmapped(first_user, [&name](Parent&) {
    EXPECT_ERROR(Domain::open(name), DomainError, "different users");
  }).join();
  const Child owner = start_owner(name);
  listener.post();
  listener.join();
}

TEST_F(UnmappedUsers, OnlyItsOwnerReplacesAStaleSocket) {
  start_owner(path).kill();
  checked(chmod(path.c_str(), 0666), "chmod");
  start_unmapped(second_user, [this](Parent&) {
    EXPECT_ERROR(Domain::open(path), DomainError, "belongs to another user");
  }).join();
  start_owner(path).kill();
}

TEST(EchoedCredentials, DoNotAdmitAnotherUser) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's runtime must be the first library";
  if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  const auto own = [](Parent& parent) {
    const Domain domain = Domain::open(parent.arg(0), {.capacity = small_capacity});
    checked(chmod(parent.arg(0).c_str(), 0666), "chmod");
    parent.post_and_linger();
  };
  const auto join = [](Parent& parent) {
    EXPECT_EQ(Domain::join(parent.arg(0)).stats().members.size(), 2U);
    become(second_user);
    EXPECT_ERROR(Domain::join(parent.arg(0)), DomainError, "it refused", "different users");
  };
  const ScratchFolder folder;
  checked(chmod(folder.path().c_str(), 0777), "chmod");
  Child::fork([&](Parent&) {
    preload_gvisor_answers();
    Child owner = Child::exec(own, {folder.path() + "/domain"});
    owner.await();
    Child::exec(join, {folder.path() + "/domain"}).join();
  }).join();
}

}  // namespace
}  // namespace tensorlease::test
