// SPDX-License-Identifier: Apache-2.0
// Tests the control channel against clients and servers that break its protocol.
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <thread>

#include "support/in_domain.hpp"
#include "tensorlease/core/region.hpp"
#include "tensorlease/ipc/control_client.hpp"

namespace tensorlease::test {
namespace {

using namespace detail;

constexpr uid_t nobody = 65534;

bool becomes_readable(const Fd& fd, std::chrono::milliseconds deadline = wait_limit) {
  pollfd watched{fd.get(), POLLIN, 0};
  return poll(&watched, 1, static_cast<int>(deadline.count())) == 1;
}

Fd connect_and_say(const std::string& name, std::string_view bytes) {
  Fd socket = Address(name).connect().socket;
  if (!bytes.empty()) send_some(socket, bytes);
  return socket;
}

Response read_response(const Fd& socket) {
  Response response;
  for (std::string bytes; !decode_frame(bytes, max_reply_size, response.reply);) {
    if (!becomes_readable(socket) ||
        receive_some(socket, bytes, &response.fds) != Transfer::moved) {
      throw std::runtime_error("no reply came");
    }
  }
  return response;
}

std::string join_frame(std::uint32_t version = layout_version) {
  proto::Request request;
  request.set_layout_version(version);
  request.mutable_join();
  return encode_frame(request);
}

std::string reply_frame(std::uint32_t version = layout_version) {
  proto::Reply reply;
  reply.set_layout_version(version);
  return encode_frame(reply);
}

void expect_newcomer_to_join(const std::string& name) {
  Child::exec(
      [](Parent& parent) { EXPECT_EQ(Domain::join(parent.arg(0), 3s).name(), parent.arg(0)); },
      {name})
      .join();
}

struct Server : InSmallDomain {
  void expect_refusal(std::string_view frame, const std::vector<std::string>& words) {
    const Response response = read_response(connect_and_say(domain.name(), frame));
    EXPECT_TRUE(mentions(response.reply.refusal(), words));
    EXPECT_TRUE(response.fds.empty());
    expect_newcomer_to_join(domain.name());
  }
};

TEST_F(Server, RefusesAnOversizedFrameWithoutWaitingForIt) {
  expect_refusal("\xff\xff\xff\x7f", {"2147483647", "4096"});
}

TEST_F(Server, RefusesAMalformedFrame) {
  expect_refusal({"\x03\0\0\0\xff\xff\xff", 7}, {"malformed"});
}

TEST_F(Server, RefusesARequestOfUnknownKind) {
  proto::Request request;
  request.set_layout_version(layout_version);
  expect_refusal(encode_frame(request), {"unknown"});
}

TEST_F(Server, RefusesAnotherLayoutVersion) {
  expect_refusal(join_frame(999), {"layout version", "999"});
}

TEST_F(Server, AnswersAFrameThatComesAByteAtATime) {
  const Fd socket = connect_and_say(domain.name(), "");
  for (const char byte : join_frame()) {
    std::string_view one(&byte, 1);
    ASSERT_EQ(send_some(socket, one), Transfer::moved);
    std::this_thread::sleep_for(2ms);
  }
  EXPECT_EQ(read_response(socket).fds.size(), 4U);
}

TEST_F(Server, SilentHalfSpokenAndVanishedClientsDelayNobodyAndTakeFewDescriptors) {
  const std::size_t before = descriptor_count();
  std::vector<Fd> clients;
  for (int i = 0; i < 100; ++i) {
    clients.push_back(connect_and_say(domain.name(), ""));
    clients.push_back(connect_and_say(domain.name(), join_frame().substr(0, 5)));
    connect_and_say(domain.name(), join_frame());
  }
  // The newcomer would time out if it had to wait for any of these clients, which get 5 s each.
  expect_newcomer_to_join(domain.name());
  EXPECT_LE(descriptor_count(), before + clients.size() + 16);
}

using SlowServer = Server;

TEST_F(SlowServer, HangsUpOnASilentClientInTheEnd) {
  const Fd socket = connect_and_say(domain.name(), "");
  std::string bytes;
  ASSERT_TRUE(becomes_readable(socket));
  EXPECT_EQ(receive_some(socket, bytes, nullptr), Transfer::hung_up);
}

TEST(ServerOutOfDescriptors, DoesNotSpinAndAnswersOnceItHasSomeAgain) {
  const std::string name = unique_name();
  auto member = Child::exec(
      [](Parent& parent) {
        const Domain domain = Domain::open(parent.arg(0));
        set_limit(RLIMIT_NOFILE, 64);
        std::vector<Descriptor> hoard;
        for (int fd = 0; (fd = dup(STDERR_FILENO)) >= 0;) hoard.emplace_back(fd);
        const std::clock_t start = std::clock();
        parent.ask();
        const std::clock_t spent = std::clock() - start;
        hoard.clear();
        EXPECT_LT(spent, CLOCKS_PER_SEC / 10);
        parent.await();
      },
      {name});
  member.await();
  const Fd socket = connect_and_say(name, join_frame());
  EXPECT_FALSE(becomes_readable(socket, 700ms));
  member.post();
  EXPECT_EQ(read_response(socket).fds.size(), 4U);
  member.post();
  member.join();
}

TEST(Opening, IsAnErrorAtEveryShortageOfDescriptorsAndLeavesNoneOpen) {
  if (sanitized) GTEST_SKIP() << "the sanitizers need descriptors of their own";
  Child::exec([](Parent&) {
    const std::size_t before = descriptor_count();
    bool opened = false;
    for (std::uint64_t limit = 4; !opened && limit < 64; ++limit) {
      set_limit(RLIMIT_NOFILE, limit);
      try {
        static_cast<void>(Domain::open(unique_name()));
        opened = true;
      } catch (const DomainError& error) {
        EXPECT_TRUE(mentions(error.what(), {"ulimit -n"}));
      }
    }
    EXPECT_TRUE(opened);
    EXPECT_EQ(descriptor_count(), before);
  }).join();
}

TEST(Opening, KeepsOffClosedStandardStreams) {
  Child::exec([](Parent&) {
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    const Domain domain = Domain::open(unique_name());
    EXPECT_EQ(fcntl(STDIN_FILENO, F_GETFD), -1);
    EXPECT_EQ(fcntl(STDOUT_FILENO, F_GETFD), -1);
  }).join();
}

// Opens a name whose listener answers each connection with the next of `frames`. If `file` is
// given, each answer also carries that file and the listening socket.
void open_against(const std::vector<std::string>& frames, const Fd& file = {}) {
  const std::string name = unique_name();
  const Fd listener = Address(name).listen();
  const std::jthread server([&] {
    for (std::string_view frame : frames) {
      if (!becomes_readable(listener)) return;
      const Fd client = Fd::from([&] { return accept(listener.get(), nullptr, nullptr); });
      const std::vector<int> fds{file.get(), listener.get(), listener.get(), listener.get()};
      if (!frame.empty()) send_some(client, frame, file ? fds : std::span<const int>());
    }
  });
  static_cast<void>(Domain::open(name));
}

TEST(Client, NamesBothVersionsWhenTheDomainHasAnother) {
  EXPECT_ERROR(open_against({reply_frame(999)}), DomainError, "layout version 999",
               "layout version " + std::to_string(layout_version));
}

TEST(Client, RefusesABadReply) {
  EXPECT_ERROR(open_against({"\xff\xff\xff\xff"}), DomainError, "4294967295", "limit");
  EXPECT_ERROR(open_against({{"\x01\0\0\0\xff", 5}}), DomainError, "malformed");
  EXPECT_ERROR(open_against({reply_frame()}), DomainError, "descriptors");
}

TEST(Client, AsksAgainAfterAHangUpOrHalfAReply) {
  EXPECT_ERROR(open_against({"", reply_frame().substr(0, 5), reply_frame(999)}), DomainError,
               "999");
}

TEST(Client, ChecksTheFileThatItIsGiven) {
  const Fd other = Fd::from([] { return memfd_create("other", MFD_CLOEXEC); });
  EXPECT_ERROR(open_against({reply_frame()}, other), DomainError, "not a domain's");

  const Fd file = Region::create_file({Backing::memfd, true, chunk});
  ASSERT_EQ(ftruncate(file.get(), 4096), 0);
  EXPECT_ERROR(open_against({reply_frame()}, file), DomainError, "size of its file");

  const std::uint32_t version = 999;
  ASSERT_EQ(pwrite(file.get(), &version, sizeof version, offsetof(Header::Identity, version)), 4);
  EXPECT_ERROR(open_against({reply_frame()}, file), DomainError, "layout version 999");
}

TEST(AnotherUser, IsRefusedByTheSocketsModeAndByBothEnds) {
  const ScratchFolder folder;
  const std::string path = folder.path() + "/domain";
  if (chown(folder.path().c_str(), nobody, nobody) != 0 || geteuid() == nobody) {
    GTEST_SKIP() << "only root can become another user";
  }
  const Domain domain = Domain::open(path);
  auto stranger = Child::exec(
      [](Parent& parent) {
        const std::string& name = parent.arg(0);
        checked(seteuid(nobody), "seteuid");
        EXPECT_ERROR(Domain::open(name), DomainError, "another user");
        parent.ask();
        EXPECT_ERROR(Domain::open(name), DomainError, "another user", "65534");

        // This client does not check the server's user, so the server must refuse it.
        const Fd raw = Fd::from([] { return socket(AF_UNIX, SOCK_STREAM, 0); });
        sockaddr_un address{AF_UNIX, {}};
        name.copy(address.sun_path, sizeof address.sun_path - 1);
        checked(connect(raw.get(), reinterpret_cast<sockaddr*>(&address), sizeof address),
                "connect");
        const std::string frame = join_frame();
        std::string_view unsent = frame;
        send_some(raw, unsent);
        const Response response = read_response(raw);
        EXPECT_TRUE(mentions(response.reply.refusal(), {"another user"}));
        EXPECT_TRUE(response.fds.empty());
        checked(seteuid(0), "seteuid");
      },
      {path});
  stranger.await();
  checked(chmod(path.c_str(), 0666), "chmod");
  stranger.post();
  stranger.join();
  EXPECT_EQ(domain.stats().members.size(), 1U);
}

}  // namespace
}  // namespace tensorlease::test
