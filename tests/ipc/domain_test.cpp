// SPDX-License-Identifier: Apache-2.0
// Tests opening and joining domains, by name, by path and by the environment.
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <set>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

// Starts an unrelated member that has put one message on the queue "q".
Child start_member(const std::string& name) {
  const auto stay = [](Parent& parent) {
    const Domain domain = Domain::open(parent.arg(0));
    put(domain.queue("q"), numbered(domain, 5));
    parent.post_and_linger();
  };
  auto member = Child::exec(stay, {name});
  member.await();
  return member;
}

// Each of these tests runs with a plain name and with a path.
struct Naming : ::testing::TestWithParam<bool> {
  [[nodiscard]] std::string new_name() const {
    return GetParam() ? folder.path() + "/" + unique_name() : unique_name();
  }

  ScratchFolder folder;
  std::string name = new_name();
};

INSTANTIATE_TEST_SUITE_P(Domains, Naming, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "Path" : "Name"; });

TEST_P(Naming, UnrelatedProcessesMeet) {
  const auto member = start_member(name);
  const Domain domain = Domain::open(name);
  EXPECT_EQ(domain.name(), name);
  EXPECT_EQ(number_of(next(domain.queue("q"))), 5);
  EXPECT_TRUE(Domain::join(name) == domain);
  EXPECT_EQ(domain.stats().members.size(), 2U);
  EXPECT_FALSE(Domain::open(new_name()).find_queue("q"));
}

TEST_P(Naming, JoiningNeverCreates) {
  EXPECT_ERROR(Domain::join(name), DomainError, name);
  EXPECT_ERROR(Domain::join(name), DomainError, name);
  EXPECT_EQ(entry_count(folder.path()), 0U);
}

TEST_P(Naming, RacingCreatorsMakeOneDomain) {
  const auto race = [](Parent& parent) {
    for (std::string raced; !(raced = parent.ask()).empty();) {
      const Domain domain = Domain::open(raced);
      parent.ask();
      parent.ask(std::to_string(domain.stats().members.size()));
    }
  };
  std::vector<Child> racers;
  while (racers.size() < 6) racers.push_back(Child::exec(race));
  const auto step = [&](const std::string& text) {
    std::set<std::string> answers;
    for (Child& racer : racers) racer.post(text);
    for (Child& racer : racers) answers.insert(racer.await());
    return answers;
  };
  for (Child& racer : racers) racer.await();
  for (int round = 0; round < 10; ++round) {
    // Every other round starts with a stale socket file, if the name is a path.
    if (round % 2 == 1) start_member(name).kill();
    step(name);
    ASSERT_EQ(step(""), std::set<std::string>{"6"}) << "round " << round;
    step("");
  }
}

TEST_P(Naming, RacingThreadsMakeOneMember) {
  std::vector<std::future<Domain>> threads(8);
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] { return Domain::open(name); });
  }
  const Domain domain = Domain::open(name);
  for (auto& thread : threads) EXPECT_TRUE(thread.get() == domain);
  EXPECT_EQ(domain.stats().members.size(), 1U);
}

TEST_P(Naming, OpeningSucceedsWhileOthersComeAndGo) {
  const auto come_and_go = [](Parent& parent) {
    in_two_threads([&] {
      for (int n = 0; n < 50; ++n)
        EXPECT_TRUE(is_filled(filled(Domain::open(parent.arg(0)), 64, 7), 7));
    });
  };
  auto first = Child::exec(come_and_go, {name});
  auto second = Child::exec(come_and_go, {name});
  first.join();
  second.join();
}

TEST_P(Naming, TheNameOutlivesItsCreatorAndEndsWithItsLastMember) {
  auto creator = start_member(name);
  auto second = start_member(name);
  creator.kill();
  auto third = start_member(name);
  second.kill();
  EXPECT_EQ(Domain::join(name).queue("q").size(), 3U);
  third.kill();
  EXPECT_ERROR(Domain::join(name), DomainError, name);
  EXPECT_FALSE(Domain::open(name).find_queue("q"));
}

TEST_P(Naming, TheNameOutlivesACreatorThatLeavesInGoodOrder) {
  std::optional<Domain> created = Domain::open(name);
  const auto member = start_member(name);
  created.reset();
  EXPECT_EQ(number_of(next(Domain::join(name).queue("q"))), 5);
}

TEST_P(Naming, AnyRunningMemberAdmitsANewcomer) {
  const auto creator = start_member(name);
  const auto second = start_member(name);
  creator.stop();
  EXPECT_EQ(Domain::join(name).stats().members.size(), 3U);
}

TEST_P(Naming, StoppedMembersGiveATimeoutAndNoSecondDomain) {
  const auto member = start_member(name);
  member.stop();
  EXPECT_TRUE(lasts(
      200ms, [&] { EXPECT_ERROR(Domain::open(name, {.timeout = 200ms}), TimeoutError, name); }));
  EXPECT_TRUE(lasts(50ms, [&] { EXPECT_ERROR(Domain::join(name, 50ms), TimeoutError, name); }));
  member.resume();
  EXPECT_EQ(number_of(next(Domain::open(name, {.timeout = Timeout::max()}).queue("q"))), 5);
}

TEST(Domains, WaitingForOneDelaysNoOther) {
  const std::string name = unique_name();
  const auto member = start_member(name);
  member.stop();
  auto waiter = std::async(std::launch::async, [&] { return Domain::join(name, wait_limit); });
  EXPECT_EQ(waiter.wait_for(50ms), std::future_status::timeout);
  EXPECT_TRUE(lasts(0ms, [] { filled(Domain::open(unique_name()), 1, 1); }));
  EXPECT_TRUE(lasts(0ms, [] { Child::fork([](Parent&) {}).join(); }));
  EXPECT_TRUE(lasts(50ms, [&] { EXPECT_ERROR(Domain::join(name, 50ms), TimeoutError); }));
  member.resume();
  EXPECT_EQ(waiter.get().name(), name);
}

TEST(Domains, ANameIs1To80Bytes) {
  std::string longest = unique_name() + " \xC3\xA9%s\n";
  longest.resize(80, 'x');
  const auto member = start_member(longest);
  EXPECT_EQ(Domain::join(longest).stats().name, longest);
  EXPECT_ERROR(Domain::open(longest + "x"), InvalidArgument, "81", "80");
  EXPECT_ERROR(Domain::open(""), InvalidArgument);
  EXPECT_ERROR(Domain::join(""), InvalidArgument);
}

TEST(Domains, AnErrorShowsANameAsText) {
  try {
    static_cast<void>(Domain::join(unique_name() + "\x1b[2J"));
    ADD_FAILURE() << "it joined";
  } catch (const DomainError& error) {
    EXPECT_EQ(std::string_view(error.what()).find('\x1b'), std::string_view::npos);
  }
}

TEST(Domains, OnlyTheCreatorsOptionsCount) {
  const Domain domain =
      Domain::open(unique_name(), {.backing = Backing::memfd, .capacity = 3 * mib});
  const auto join = [](Parent& parent) {
    const Stats stats =
        Domain::open(parent.arg(0), {.backing = Backing::shm, .capacity = gib}).stats();
    EXPECT_EQ(stats.backing, Backing::memfd);
    EXPECT_EQ(stats.capacity, 4 * mib);
  };
  Child::exec(join, {domain.name()}).join();
  EXPECT_ERROR(Domain::open(unique_name(), {.capacity = 0}), InvalidArgument, "capacity");
  EXPECT_TRUE(fits(Domain::open(unique_name(), {.capacity = SIZE_MAX}), mib));
}

TEST(Paths, ARelativeOneIsMadeAbsoluteAndMeansTheSameDomain) {
  const ScratchFolder folder;
  const Domain domain = Domain::open(folder.path() + "/socket");
  const auto join = [](Parent& parent) {
    std::filesystem::current_path(parent.arg(0));
    const Domain joined = Domain::join("./socket");
    std::filesystem::current_path("/");
    EXPECT_TRUE(joined.name().starts_with(parent.arg(0) + "/")) << joined.name();
    EXPECT_TRUE(Domain::join(parent.arg(0) + "/socket") == joined);
  };
  Child::exec(join, {folder.path()}).join();
}

TEST(Paths, TheSocketIsForItsOwnerOnly) {
  const ScratchFolder folder;
  const Domain domain = Domain::open(folder.path() + "/socket");
  struct stat status {};
  checked(::stat(domain.name().c_str(), &status), "stat");
  EXPECT_TRUE(S_ISSOCK(status.st_mode));
  EXPECT_EQ(status.st_mode & (S_IWGRP | S_IWOTH), 0U);
}

TEST(Paths, AFileThatIsNoSocketIsLeftAlone) {
  const ScratchFolder folder;
  const std::string path = folder.path() + "/notes";
  std::ofstream(path) << "precious";
  EXPECT_ERROR(Domain::open(path), Error, path, "socket");
  EXPECT_EQ(std::filesystem::file_size(path), 8U);
  EXPECT_ERROR(Domain::open(folder.path()), Error, folder.path());
  EXPECT_ERROR(Domain::open(folder.path() + "/absent/socket"), DomainError, "absent");
  EXPECT_ERROR(Domain::open(path + std::string("\0x", 2)), InvalidArgument);
}

TEST(Environment, NamesTheDefaultDomain) {
  const Domain domain = Domain::open(unique_name());
  const auto send = [](Parent& parent) {
    set_environment("TENSORLEASE_DOMAIN", parent.arg(0));
    put(Domain::open_default().queue("q"), numbered(Domain::open_default(), 5));
  };
  Child::exec(send, {domain.name()}).join();
  EXPECT_EQ(number_of(next(domain.queue("q"))), 5);
}

TEST(Environment, WithoutItTheDefaultDomainIsPrivateAndLasts) {
  const auto stay = [](Parent& parent) {
    const std::string name = Domain::open_default().name();
    EXPECT_EQ(Domain::open_default().name(), name);
    EXPECT_EQ(std::getenv("TENSORLEASE_DOMAIN"), nullptr);
    Child::fork([&](Parent&) { EXPECT_EQ(Domain::open_default().name(), name); }).join();
    parent.post_and_linger(name);
  };
  auto first = Child::exec(stay);
  auto second = Child::exec(stay);
  const std::string name = first.await();
  EXPECT_NE(second.await(), name);
  EXPECT_EQ(Domain::join(name).name(), name);
}

TEST(Environment, SetsTheBackingAndCapacityUnlessOptionsDo) {
  Child::exec([](Parent&) {
    const auto stats_with = [](const char* variable, const char* value,
                               DomainOptions options = {}) {
      set_environment(variable, value);
      return Domain::open(unique_name(), options).stats();
    };
    EXPECT_EQ(stats_with("TENSORLEASE_BACKING", "shm").backing, Backing::shm);
    EXPECT_EQ(stats_with("TENSORLEASE_BACKING", "shm", {.backing = Backing::memfd}).backing,
              Backing::memfd);
    EXPECT_EQ(stats_with("TENSORLEASE_BACKING", "memfd").backing, Backing::memfd);
    EXPECT_EQ(stats_with("TENSORLEASE_CAPACITY", "4194304").capacity, 4 * mib);
    EXPECT_EQ(stats_with("TENSORLEASE_CAPACITY", "6144K").capacity, 6 * mib);
    EXPECT_EQ(stats_with("TENSORLEASE_CAPACITY", "512M").capacity, 512 * mib);
    EXPECT_EQ(stats_with("TENSORLEASE_CAPACITY", "1GiB").capacity, gib);
    EXPECT_GE(stats_with("TENSORLEASE_CAPACITY", "1T").capacity, gib);
    EXPECT_EQ(stats_with("TENSORLEASE_CAPACITY", "1G", {.capacity = chunk}).capacity, chunk);
  }).join();
}

TEST(Environment, ABadValueIsAnErrorThatNamesIt) {
  const auto open = [](Parent& parent) {
    set_environment(parent.arg(0), parent.arg(1));
    EXPECT_ERROR(Domain::open_default(), InvalidArgument, parent.arg(0), parent.arg(1));
  };
  Child::exec(open, {"TENSORLEASE_BACKING", "disk"}).join();
  for (const char* bad :
       {"lots", "-1", "0", "12X", "1Gx", "G", "1 2", "18446744073709551616", "16777217T"}) {
    Child::exec(open, {"TENSORLEASE_CAPACITY", bad}).join();
  }
  Child::exec([](Parent&) {
    set_environment("TENSORLEASE_DOMAIN", std::string(81, 'x'));
    EXPECT_ERROR(Domain::open_default(), InvalidArgument, "TENSORLEASE_DOMAIN");
  }).join();
}

TEST(NoDaemon, LinkingStartsNoThreadAndOpeningStartsOnlyOne) {
  Child::exec([](Parent&) {
    EXPECT_EQ(thread_count(), 1U);
    // ThreadSanitizer starts a thread of its own along with the program's first.
    std::promise<void> done;
    const auto first =
        std::async(std::launch::async, [wait = done.get_future()] { wait.wait_for(wait_limit); });
    const std::size_t before = thread_count();
    const Domain domain = Domain::open(unique_name());
    put(Domain::open(domain.name()).queue("q"), numbered(domain, 1));
    EXPECT_EQ(thread_count(), before + 1);
    EXPECT_EQ(::waitpid(-1, nullptr, WNOHANG), -1) << "it started a process";
    std::ifstream maps("/proc/self/maps");
    EXPECT_FALSE(mentions({std::istreambuf_iterator<char>(maps), {}}, {"libcuda"}));
    done.set_value();
  }).join();
}

TEST(NoDaemon, TheLoopThreadTakesNoSignal) {
  Child::exec([](Parent&) {
    const Domain domain = Domain::open(unique_name());
    sigset_t blocked;
    ::sigemptyset(&blocked);
    ::sigaddset(&blocked, SIGUSR1);
    ::pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    ::kill(::getpid(), SIGUSR1);  // This signal is fatal in any thread that does not block it.
    const timespec deadline{wait_limit.count(), 0};
    EXPECT_EQ(::sigtimedwait(&blocked, nullptr, &deadline), SIGUSR1);
  }).join();
}

}  // namespace
}  // namespace tensorlease::test
