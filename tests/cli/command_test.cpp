// SPDX-License-Identifier: Apache-2.0
// Tests the command by running it as a user does.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <map>

#include "examples/program.hpp"
#include "inspect/domain_report.hpp"
#include "support/in_domain.hpp"
#include "support/sandbox.hpp"
#include "tensorlease/ipc/address.hpp"

namespace tensorlease::test {
namespace {

using Json = nlohmann::json;
using Words = std::vector<std::string>;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr const char* program = PROGRAMS_FOLDER "/tensorlease";

struct Command : Program {
  explicit Command(Words words) : Program((words.insert(words.begin(), program), words)) {}

  [[nodiscard]] std::string text(int status = 0) const {
    EXPECT_EQ(wait(), status) << output() << errors();
    EXPECT_THAT(output() + errors(), Not(HasSubstr("\x1b")));
    EXPECT_THAT(errors(), Not(HasSubstr("Sanitizer")));
    return output();
  }
  [[nodiscard]] Json json(int status = 0) const { return Json::parse(text(status)); }
};

// Starts a member of a new domain, with a full queue, an unredeemed ticket and its own tensor.
Child start_job(const std::string& name, const std::string& queue_name = "batches") {
  const auto job = [](Parent& parent) {
    const Domain domain = Domain::open(parent.arg(0), {.capacity = small_capacity});
    const Queue queue = domain.queue(parent.arg(1), {.capacity = 2});
    for (int i = 0; i < 2; ++i) put(queue, {{"x", filled(domain, kib, 1)}});
    const std::string ticket = domain.ticket(filled(domain, 4 * kib, 1));
    const Tensor own = filled(domain, mib, 1);
    parent.post_and_linger();
  };
  Child child = Child::exec(job, {name, queue_name});
  child.await();
  return child;
}

TEST(Usage, HelpAndVersion) {
  EXPECT_TRUE(mentions(Command({"--help"}).text(), {"ls", "top", "doctor", "stress"}));
  EXPECT_THAT(Command({"--version"}).text(), ::testing::StartsWith("tensorlease "));
  for (const char* name : {"ls", "top", "doctor", "stress"}) {
    EXPECT_TRUE(mentions(Command({name, "--help"}).text(), {name, "--json"}));
  }
}

TEST(Usage, AWrongCommandLineIsNamed) {
  const std::vector<std::pair<Words, std::string>> cases{
      {{}, "tensorlease [OPTIONS] [SUBCOMMAND]"},
      {{"frobnicate\x1b"}, "frobnicate\\x1b"},
      {{"doctor", "--fix"}, "--fix"},
      {{"ls", "x", "--timeout", "nan"}, "--timeout"},
      {{"top", "x", "--interval", "0"}, "--interval"},
      {{"stress", "--kills", "-1"}, "--kills"},
      {{"stress", "--seconds", "1x"}, "--seconds"},
      {{"stress", "--consumers", "0"}, "--consumers"},
      {{"stress", "--max-size", "big"}, "--max-size"},
      {{"stress", "--min-size", "2K", "--max-size", "1K"}, "--min-size"},
      {{"stress", "--producers", "2000"}, "limit is 2000"}};
  for (const auto& [words, complaint] : cases) {
    const Command command(words);
    EXPECT_EQ(command.text(2), "");
    EXPECT_THAT(command.errors(), HasSubstr(complaint));
  }
}

TEST(Ls, ShowsWhoHoldsWhatWithoutJoining) {
  const ScratchFolder folder;
  for (const std::string& name : {unique_name(), folder.path() + "/socket"}) {
    const Child job = start_job(name);
    EXPECT_TRUE(mentions(Command({"ls", name}).text(), {name, std::to_string(job.pid()), "1.0 MiB",
                                                        "batches", "2/2", "4.0 KiB"}));
    const Json domain = Command({"ls", "--json", name}).json()["domains"].at(0);
    ASSERT_EQ(domain.at("members").size(), 1);
    const Json& member = domain["members"][0];
    EXPECT_EQ(member.at("pid"), job.pid());
    EXPECT_EQ(member.at("held").at("bytes"), mib);
    EXPECT_EQ(member.at("limbo").at("bytes"), 6 * kib);
    EXPECT_EQ(domain.at("queues").at(0).at("depth"), 2);
    EXPECT_EQ(domain.at("scopes").at(0).at("tickets"), 1);
  }
}

TEST(Ls, ShowsTopicsTheirSubscribersAndTheCatalog) {
  const Domain domain = Domain::open(unique_name(), {.capacity = small_capacity});
  const Topic batches = domain.topic("batches\x1b", {.capacity = 4});
  const Subscription quick = batches.subscribe();
  Child slow = Child::fork([&](Parent& parent) {
    const Subscription unread = batches.subscribe();
    parent.post_and_linger();
  });
  slow.await();
  for (int i = 0; i < 3; ++i) batches.send({{"x", filled(domain, kib, 1)}});
  EXPECT_TRUE(quick.try_receive() && quick.try_receive());
  const Topic news = domain.topic("news", {.policy = TopicPolicy::latest});
  news.send({{"x", filled(domain, 5 * kib, 1)}});
  news.close();
  for (int i = 0; i < 2; ++i) domain.catalog().publish("model\n", {{"w", filled(domain, mib, 1)}});

  const std::string slow_first = "batches\\\\x1b +" + std::to_string(slow.pid()) + " +3\n.*x1b +" +
                                 std::to_string(getpid()) + " +1\n";
  const std::string text = Command({"ls", domain.name()}).text();
  EXPECT_THAT(text, ContainsRegex("x1b +wait +2 +3/4 +3.0 KiB +3 +open"));
  EXPECT_THAT(text, ContainsRegex("news +latest +0 +1/1 +5.0 KiB +1 +closed"));
  EXPECT_THAT(text, ContainsRegex(slow_first));
  EXPECT_THAT(text, ContainsRegex("model.x0a +2 +1.0 MiB +1\n"));
  EXPECT_THAT(Command({"top", "--interval", "0.01", domain.name()}).text(),
              ContainsRegex("3.0 KiB +0.0 +receivers: messages wait"));

  const Json seen = Command({"top", "--json", "--interval", "0.01", domain.name()}).json();
  const Json& topics = seen.at("domains").at(0).at("topics");
  EXPECT_EQ(topics.at(0).at("subscribers"),
            Json({{{"pid", getpid()}, {"unread", 1}}, {{"pid", slow.pid()}, {"unread", 3}}}));
  EXPECT_EQ(topics[0].at("held").at("bytes"), 3 * kib);
  EXPECT_EQ(topics[0].at("bottleneck"), "receivers");
  EXPECT_EQ(topics.at(1).at("policy"), "latest");
  const Json& entry = seen["domains"][0].at("catalog").at(0);
  EXPECT_EQ(entry.at("name"), "model\n");
  EXPECT_EQ(entry.at("version"), 2);
  EXPECT_EQ(entry.at("held").at("bytes"), mib);
}

TEST(Ls, ShowsEachCacheAndItsHitRate) {
  const Domain domain = Domain::open(unique_name(), {.capacity = small_capacity});
  const Cache images = domain.cache("images\x1b[2J", {.capacity = 5 * mib / 2});
  for (int key = 0; key < 3; ++key) images.put(key, {{"x", filled(domain, mib, 1)}});
  for (const int key : {0, 1, 2, 2}) static_cast<void>(images.get(key));
  const Cache unread = domain.cache("unread", {.capacity = kib, .policy = CachePolicy::keep});
  unread.put(0, {{"x", filled(domain, mib, 1)}});
  const Cache warm = domain.cache("warm", {.capacity = mib});
  for (int lookup = 0; lookup < 1000; ++lookup) warm.get_or_compute(0, [] { return Message(); });

  const std::string text = Command({"ls", domain.name()}).text();
  EXPECT_THAT(text, ContainsRegex("images.x1b.2J +lru +2 +2.0 MiB +2.5 MiB +75% +3 +1 +1 +0\n"));
  EXPECT_THAT(text, ContainsRegex("unread +keep +0 +0 B +1.0 KiB +- +0 +0 +0 +1\n"));
  EXPECT_THAT(text, ContainsRegex("warm .* 99% +999 +1 "));

  const Json caches = Command({"ls", "--json", domain.name()}).json()["domains"][0].at("caches");
  EXPECT_EQ(caches.at(0).at("name"), "images\x1b[2J");
  EXPECT_EQ(caches[0].at("policy"), "lru");
  EXPECT_EQ(caches[0].at("entries"), 2);
  EXPECT_EQ(caches[0].at("bytes"), images.stats().bytes);
  EXPECT_EQ(caches[0].at("capacity"), 5 * mib / 2);
  EXPECT_EQ(caches[0].at("evictions"), 1);
  EXPECT_EQ(caches[0].at("hit_rate"), 0.75);
  EXPECT_TRUE(caches.at(1).at("hit_rate").is_null());
}

TEST(Ls, SaysWhichDomainsAreStoppedAbsentOrMisnamed) {
  const std::string name = unique_name();
  const Child job = start_job(name);
  job.stop();
  const Json domains =
      Command({"ls", "--json", name, unique_name(), std::string(81, 'x')}).json(1)["domains"];
  EXPECT_EQ(domains.at(0).at("state"), "not answering");
  EXPECT_EQ(domains.at(1).at("state"), "absent");
  EXPECT_EQ(domains.at(2).at("state"), "refused");
  EXPECT_THAT(Command({"top", "--timeout", "0.05", name}).text(1), HasSubstr("not answering"));
  job.resume();
  EXPECT_THAT(Command({"ls", "--timeout", "20", name}).text(), HasSubstr("batches"));
}

// The child has a network namespace of its own, so it sees only the domains that it makes.
TEST(Ls, FindsEveryDomainAndKeepsOddNamesHarmless) {
  Child child = Child::fork([](Parent& parent) {
    const std::string user = std::to_string(geteuid());
    const std::string group = std::to_string(getegid());
    if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0 ||
        !(std::ofstream("/proc/self/uid_map") << user + " " + user + " 1" << std::flush)) {
      return parent.post("refused");
    }
    std::ofstream("/proc/self/setgroups") << "deny";
    std::ofstream("/proc/self/gid_map") << group + " " + group + " 1";
    parent.post();
    EXPECT_THAT(Command({"ls"}).text(), HasSubstr("no live domain"));

    const Child odd = start_job("a\x1b[2J\n\xff\"", "q\x1b\xc2\x9b");
    const Child plain = start_job("b");
    EXPECT_TRUE(mentions(Command({"top", "--interval", "0.01"}).text(),
                         {"a\\x1b[2J\\x0a\\xff", "q\\x1b\\xc2\\x9b", "domain \"b\""}));
    const Json domains = Command({"ls", "--json"}).json()["domains"];
    ASSERT_EQ(domains.size(), 2);
    EXPECT_EQ(domains[0].at("name"), "a\x1b[2J\n\uFFFD\"");
  });
  if (child.await() == "refused") GTEST_SKIP() << "the kernel refuses a network namespace";
  child.join();
}

TEST(Top, PrintsRatesAndTheBottleneckOnceWhenPiped) {
  const std::string name = unique_name();
  const Child job = start_job(name);
  EXPECT_TRUE(mentions(Command({"top", "--interval", "0.05", name}).text(),
                       {"SENT/S", "receivers: messages wait"}));

  const Domain domain = Domain::join(name);
  const Queue queue = domain.queue("busy", {.capacity = Queue::unbounded});
  const Command top({"top", "--json", "--interval", "0.5", name});
  EXPECT_TRUE(eventually([&] {
    put(queue, {});
    return !top.output().empty();
  }));
  const Json busy = top.json()["domains"].at(0).at("queues").at(1);
  EXPECT_GT(busy.at("sent_per_second"), 0);
  EXPECT_EQ(busy.at("received_per_second"), 0);
  EXPECT_EQ(busy.at("bottleneck"), "receivers");
  EXPECT_TRUE(busy.at("capacity").is_null());
}

TEST(Top, ShowsWhatACacheDidInTheInterval) {
  const Domain domain = Domain::open(unique_name(), {.capacity = small_capacity});
  const Cache cache = domain.cache("images", {.capacity = mib});
  cache.get_or_compute(0, [] { return Message(); });
  EXPECT_THAT(Command({"top", "--interval", "0.01", domain.name()}).text(),
              ContainsRegex("HITS/S.*\n +images +lru +1 .* 1.0 MiB +- +0.0 +0.0 +0.0 +0.0\n"));

  const Command top({"top", "--json", "--interval", "0.3", domain.name()});
  EXPECT_TRUE(eventually([&] { return cache.get(0) && !top.output().empty(); }));
  const Json seen = top.json()["domains"].at(0).at("caches").at(0);
  EXPECT_GT(seen.at("hits_per_second"), 0);
  EXPECT_EQ(seen.at("misses_per_second"), 0);
  EXPECT_EQ(seen.at("interval_hit_rate"), 1);
  EXPECT_LT(seen.at("hit_rate"), 1);
}

TEST(Top, RefreshesOnATerminalAndKeepsNoDomainAlive) {
  const std::string name = unique_name();
  Child job = start_job(name);
  const Descriptor terminal(checked(posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK), "posix_openpt"));
  checked(unlockpt(terminal.get()), "unlockpt");
  const Program top({"sh", "-c", R"(TERM=xterm exec "$0" top --interval 0.05 "$1" >"$2")", program,
                     name, ptsname(terminal.get())});
  const auto shows = [&](const char* text) {
    std::string screen;
    return eventually([&] {
      for (char byte = 0; read(terminal.get(), &byte, 1) == 1;) screen += byte;
      return static_cast<bool>(mentions(screen, {"\x1b[H", text}));
    });
  };
  EXPECT_TRUE(shows("batches"));
  job.kill();
  EXPECT_TRUE(shows("absent"));
}

TEST(Doctor, PassesHere) {
  EXPECT_TRUE(mentions(Command({"doctor"}).text(), {"/dev/shm", "backing", "cgroup", "trial"}));
  EXPECT_EQ(Command({"doctor", "--json"}).json().at("passed"), true);
}

TEST(Doctor, FailsWithTheCauseAndItsRemedy) {
  Child::fork([](Parent&) {
    set_limit(RLIMIT_FSIZE, mib);
    EXPECT_TRUE(mentions(Command({"doctor"}).text(1), {"RLIMIT_FSIZE", "remedy", "ulimit -f"}));
    set_environment("TENSORLEASE_BACKING", "floppy");
    const Json report = Command({"doctor", "--json"}).json(1);
    EXPECT_EQ(report.at("passed"), false);
    EXPECT_THAT(report.at("checks").at(0).at("found"), HasSubstr("floppy"));
  }).join();
}

// Returns each check's status and finding, with its remedy.
std::map<std::string, std::string> doctor_results(int status) {
  std::map<std::string, std::string> results;
  const Json report = Command({"doctor", "--json"}).json(status);
  for (const Json& check : report.at("checks")) results[check.at("check")] = check.dump();
  return results;
}

TEST(Doctor, TriesWhatTheRuntimeReliesOn) {
  const auto results = doctor_results(0);
  for (const char* check : {"locks", "hole punching", "trial", "fork"}) {
    EXPECT_THAT(results.at(check), HasSubstr("\"ok\""));
  }
}

TEST(Doctor, FindsThatHolesCannotBePunchedOrOnlySeemToBe) {
  Child::fork([](Parent&) {
    refuse_hole_punching();
    EXPECT_TRUE(mentions(doctor_results(0).at("hole punching"),
                         {"warning", "stays committed", "TENSORLEASE_CAPACITY"}));
    intercept({SYS_fallocate, 1, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE}, 0);
    EXPECT_TRUE(mentions(doctor_results(1).at("hole punching"), {"failure", "outlasted"}));
  }).join();
}

TEST(Doctor, FindsLocksThatAreMissingInvisibleOrEverlasting) {
  const auto expect_failure = [](int command, int error, const std::string& cause) {
    Child::fork([&](Parent&) {
      intercept({SYS_fcntl, 1, static_cast<std::uint32_t>(command)}, error);
      EXPECT_TRUE(mentions(doctor_results(1).at("locks"), {"failure", cause}));
    }).join();
  };
  expect_failure(F_OFD_SETLK, EINVAL, "gVisor");
  expect_failure(F_OFD_SETLK, 0, "would seem dead");
  expect_failure(F_OFD_GETLK, 0, "still seen");
}

TEST(Doctor, FindsThatAForkedChildIsNoMember) {
  Child::fork([](Parent&) {
    // The child is then left without the domain's mapping.
    intercept({SYS_madvise, 2, MADV_DOFORK}, EINVAL);
    set_environment("ASAN_OPTIONS", "handle_segv=0");
    set_environment("TSAN_OPTIONS", "handle_segv=0");
    set_limit(RLIMIT_CORE, 0);
    EXPECT_TRUE(mentions(doctor_results(1).at("fork"), {"failure", "not a member", "spawn"}));
  }).join();
}

TEST(Doctor, SaysThatAnUnfitDevShmIsNotUsed) {
  const Isolation roomy{.dev_shm = 1024 * gib};
  SKIP_IF_REFUSED(roomy);
  if (geteuid() != 0) GTEST_SKIP() << "only root can still mount after an exec";
  const auto body = [](Parent&) {
    EXPECT_THAT(doctor_results(0).at("backing"), HasSubstr("shm, "));
    checked(mount("ramfs", "/dev/shm", "ramfs", 0, nullptr), "mount");
    const auto results = doctor_results(0);
    EXPECT_THAT(results.at("/dev/shm"), HasSubstr("tmpfs"));
    EXPECT_THAT(results.at("backing"), HasSubstr("memfd, "));
    set_environment("TENSORLEASE_BACKING", "shm");
    EXPECT_THAT(doctor_results(1).at("/dev/shm"), HasSubstr("failure"));
  };
  Child::exec(body, {}, roomy).join();
}

// AddressSanitizer's own allocator can stay locked in the fork of a process with busy threads.
constexpr const char* threads = address_sanitized ? "--threads=1" : "--threads=2";

// Joins the domain of a storm that this test started.
Domain join_storm(const Command& storm) {
  const std::string start = "stress-" + std::to_string(storm.pid()) + "-";
  Words names;
  EXPECT_TRUE(eventually([&] {
    std::ifstream sockets("/proc/net/unix");
    names = cli::find_domains(sockets, detail::Address::abstract_prefix() + start);
    return !names.empty();
  }));
  return Domain::join(start + names.at(0));
}

Queue busy_queue_of(const Domain& domain) {
  EXPECT_TRUE(eventually([&] {
    const std::vector<QueueStats> queues = domain.stats().queues;
    return !queues.empty() && queues[0].received > 0;
  }));
  return domain.queue("bounded");
}

// Long storms on a quiet machine check the recovery time, so these tests allow for a busy one.
TEST(SlowStress, PassesWhereHolesCannotBePunchedAndSaysSo) {
  Child::fork([](Parent&) {
    refuse_hole_punching();
    const Command storm({"stress", threads, "--json", "--seconds", "1", "--max-recovery", "10"});
    EXPECT_EQ(storm.json().at("errors"), 0);
    EXPECT_THAT(storm.errors(), HasSubstr("cannot punch holes"));
  }).join();
}

TEST(SlowStress, ASeededStormFindsNothing) {
  const Json report = Command({"stress", threads, "--json", "--seed", "1", "--kills", "1000",
                               "--seconds", "12", "--max-recovery", "10"})
                          .json();
  for (const char* fault : {"corrupt", "duplicated", "disordered", "lost", "leaked_bytes", "wedged",
                            "miscounted", "errors"}) {
    EXPECT_EQ(report.at(fault), 0) << fault;
  }
  for (const char* event : {"kills", "messages", "kills_in_windows", "kills_while_joining", "stops",
                            "recovery_max_ms", "topic_deliveries", "catalog_reads", "cache_hits"}) {
    EXPECT_GT(report.at(event), 0) << event;
  }
}

TEST(SlowStress, KillsLandInEveryPartOfACachesWork) {
  const Json report = Command({"stress", threads, "--json", "--cache-only", "--seed", "1",
                               "--kills", "400", "--max-recovery", "10"})
                          .json();
  EXPECT_GE(report.at("kills_in_caches"), 400);
  EXPECT_EQ(report.at("topic_deliveries"), 0);
  for (const char* event : {"kills_while_reading", "kills_while_filling", "kills_while_evicting",
                            "kills_while_computing", "kills_while_removing", "cache_hits",
                            "cache_evictions", "cache_rejections", "cache_takeovers"}) {
    EXPECT_GT(report.at(event), 0) << event;
  }
}

TEST(SlowStress, CatchesAMemberThatReadsACacheAndKeepsAValue) {
  const Command storm({"stress", threads, "--json", "--cache-only", "--kills", "0", "--seconds",
                       "60", "--max-recovery", "0.1"});
  const Domain domain = join_storm(storm);
  std::optional<Message> kept;
  EXPECT_TRUE(eventually([&] {
    const std::optional<Cache> cache = domain.find_cache("evicting");
    if (cache) kept = cache->get(0);
    return kept && kept->size() != 0;
  }));
  // The storm records none of these misses, and has too few unfinished lookups to explain them.
  const Cache cache = domain.cache("evicting");
  for (int lookup = 0; lookup < 100'000; ++lookup) static_cast<void>(cache.get(-1));
  kill(storm.pid(), SIGTERM);

  const Json report = storm.json(1);
  EXPECT_GT(report.at("miscounted"), 0);
  EXPECT_GT(report.at("leaked_bytes"), 0);
}

TEST(SlowStress, WithoutKillsResourcesStayFlat) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's own memory grows";
  const Json report = Command({"stress", "--json", "--kills", "0", "--messages", "100000"}).json();
  EXPECT_GE(report.at("messages"), 100000);
  EXPECT_EQ(report.at("kills"), 0);
  EXPECT_EQ(report.at("killed_taking"), 0);
  EXPECT_GT(report.at("forks"), 0);
  EXPECT_GE(report.at("peak_members"), 9);
  EXPECT_EQ(report.at("early").at("descriptors"), report.at("end").at("descriptors"));
}

TEST(SlowStress, CatchesAMemberThatStealsRepeatsSpoilsAndKeeps) {
  const Command storm({"stress", threads, "--json", "--kills", "0", "--seconds", "60"});
  const Queue queue = busy_queue_of(join_storm(storm));
  const Message stolen = next(queue);
  Message repeated = next(queue);
  while (repeated.size() == 0) repeated = next(queue);
  *repeated.begin()->tensor.data<std::uint8_t>() ^= 1;
  put(queue, repeated);
  put(queue, repeated);
  kill(storm.pid(), SIGTERM);

  const Json report = storm.json(1);
  for (const char* fault : {"corrupt", "duplicated", "lost", "leaked_bytes"}) {
    EXPECT_GT(report.at(fault), 0) << fault;
  }
  EXPECT_THAT(report.at("failures").dump(), HasSubstr("pid " + std::to_string(getpid())));
}

TEST(SlowStress, CatchesARouteThatNothingPassesThrough) {
  // No tensor of this size fits in the domain.
  const std::string text = Command({"stress", "--kills", "0", "--patience", "1", "--capacity", "2M",
                                    "--min-size", "4M", "--max-size", "4M"})
                               .text(1);
  EXPECT_TRUE(mentions(text, {"FAILED: wedged is", "nothing passes through"}));
}

TEST(SlowStress, LeavesNoChildBehind) {
  for (const int signal : {SIGINT, SIGKILL}) {
    const Command storm({"stress", threads, "--seconds", "60", "--max-recovery", "10"});
    busy_queue_of(join_storm(storm));
    EXPECT_GT(storm.processes().size(), 2);
    // A terminal sends Ctrl-C to the whole group.
    kill(signal == SIGINT ? -storm.pid() : storm.pid(), signal);
    EXPECT_EQ(storm.text(128 + signal).ends_with("passed until interrupted\n"), signal == SIGINT);
    EXPECT_TRUE(eventually([&] { return storm.processes().empty(); }));
  }
}

}  // namespace
}  // namespace tensorlease::test
