// SPDX-License-Identifier: Apache-2.0
// Tests TENSORLEASE_GUARD in a program without Python.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

Domain open_guarded() {
  signal(SIGSEGV, SIG_DFL);  // A sanitizer's handler would report a fault and exit.
  set_environment("TENSORLEASE_GUARD", "1");
  set_limit(RLIMIT_CORE, 0);
  return Domain::open(unique_name(), {.capacity = small_capacity});
}

Tensor through_catalog(const Domain& domain, const Tensor& tensor, std::string_view name = "e") {
  domain.catalog().publish(name, {{"t", tensor}});
  return domain.catalog().get(name).value().message.at("t");
}

// Runs `body` in a fork. Returns its standard error, followed by "signal N" or "status N".
std::string outcome_of(const std::function<void()>& body) {
  std::array<int, 2> ends{};
  checked(pipe(ends.data()), "pipe");
  const pid_t pid = checked(fork(), "fork");
  if (pid == 0) {
    alarm(60);
    dup2(ends[1], STDERR_FILENO);
    body();
    _exit(0);
  }
  close(ends[1]);
  const Descriptor output(ends[0]);
  std::string text;
  for (char next = 0; read(output.get(), &next, 1) == 1;) text += next;
  int status = 0;
  checked(waitpid(pid, &status, 0), "waitpid");
  return text + (WIFSIGNALED(status) ? "signal " + std::to_string(WTERMSIG(status))
                                     : "status " + std::to_string(WEXITSTATUS(status)));
}

void write_at(void* address) { *static_cast<volatile std::uint8_t*>(address) = 1; }

std::string outcome_of_write(void* address) {
  return outcome_of([address] { write_at(address); });
}

void* read_only_page() { return mmap(nullptr, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

TEST(Guard, AWriteNamesTheChannelAndChangesNothing) {
  Child::exec([](Parent&) {
    const Domain domain = open_guarded();
    const Topic topic = domain.topic("a\x1b[2J\n");
    const Subscription subscription = topic.subscribe();
    const Cache cache = domain.cache("c");
    const auto make = [&] { return Message{{"t", filled(domain, 8, 7)}}; };
    put(topic, make());
    cache.put(0, make());
    const std::vector<std::pair<Tensor, std::string>> received{
        {next(subscription).at("t"), R"(from topic "a\x1b[2J\x0a":)"},
        {through_catalog(domain, make().at("t")), R"(from catalog entry "e":)"},
        {cache.get(0).value().at("t"), R"(from cache "c":)"},
        {cache.get_or_compute(0, make).at("t"), R"(from cache "c":)"},
        {cache.get_or_compute(1, make).at("t"), R"(from cache "c":)"}};
    for (const auto& [tensor, origin] : received) {
      EXPECT_TRUE(mentions(outcome_of_write(tensor.slice(0, 7, 8).data()), {origin, "signal 11"}));
      EXPECT_TRUE(is_filled(tensor, 7));
    }
  }).join();
}

TEST(Guard, AWriteNamesEveryChannelOrSaysThatThePointerIsStale) {
  Child::exec([](Parent&) {
    const Domain domain = open_guarded();
    Tensor first = through_catalog(domain, filled(domain, 8, 7), "first");
    Tensor second = through_catalog(domain, first, "second");
    void* const address = first.data();
    EXPECT_TRUE(mentions(outcome_of_write(address), {"\"first\"", " and from ", "\"second\""}));
    first = second = Tensor();
    EXPECT_TRUE(mentions(outcome_of_write(address), {"the pointer is stale", "signal 11"}));
  }).join();
}

TEST(Guard, OtherHandlesToTheStorageStayWritableAndEqual) {
  Child::exec([](Parent&) {
    const Domain domain = open_guarded();
    {
      const Tensor own = filled(domain, 8, 7);
      const Tensor guarded = through_catalog(domain, own);
      const Queue queue = domain.queue("q");
      put(queue, {{"guarded", guarded}, {"own", own}});
      std::uint8_t value = 0;
      for (const Tensor& other : {own, next(queue).at("guarded"), redeem(domain.ticket(guarded))}) {
        std::memset(other.data(), ++value, 8);
        EXPECT_TRUE(is_filled(guarded, value));
        EXPECT_TRUE(other.storage() == guarded.storage());
        EXPECT_TRUE(other.storage().id() == guarded.storage().id());
      }
      EXPECT_FALSE(guarded.storage() == filled(domain, 8, 7).storage());
      EXPECT_FALSE(guarded.storage() == Storage());
      EXPECT_TRUE(Domain::of(guarded.storage()) == domain);
    }
    domain.catalog().remove("e");
    domain.check_no_leaks();
  }).join();
}

TEST(Guard, AGuardedHandleKeepsItsStorageAndItsDomainAlsoInAChild) {
  Child::exec([](Parent&) {
    const std::size_t threads = thread_count();
    Tensor guarded;
    {
      const Domain domain = open_guarded();
      guarded = through_catalog(domain, filled(domain, most, 7));
      domain.catalog().remove("e");
    }
    scribble(Domain::of(guarded.storage()));
    EXPECT_TRUE(is_filled(guarded, 7));
    Child child = Child::fork([&](Parent& parent) {
      parent.await();
      scribble(Domain::of(guarded.storage()));
      EXPECT_TRUE(is_filled(guarded, 7));
    });
    guarded = Tensor();
    EXPECT_TRUE(sanitized || eventually([&] { return thread_count() == threads; }));
    child.post("dropped");
    child.join();
  }).join();
}

TEST(Guard, NewRecycledAndFreedMemoryIsPoisoned) {
  Child::exec([](Parent&) {
    const Domain domain = open_guarded();
    Tensor tensor = domain.empty({3}, float64);
    EXPECT_TRUE(std::isnan(tensor.data<double>()[2]));
    std::memset(tensor.data(), 0, tensor.nbytes());
    const double* stale = tensor.data<double>();
    const std::string ticket = domain.ticket(tensor);
    tensor = Tensor();
    EXPECT_EQ(stale[2], 0);
    static_cast<void>(redeem(ticket));
    EXPECT_TRUE(std::isnan(stale[2]));

    // Here the last holder is the cache, and not a process.
    const Cache cache = domain.cache("c");
    cache.put(0, {{"t", domain.zeros({1000}, float64)}});
    stale = cache.get(0).value().at("t").data<double>();
    EXPECT_EQ(stale[999], 0);
    cache.remove(0);
    EXPECT_TRUE(std::isnan(stale[999]));

    const Queue queue = domain.queue("q");
    put(queue, {{"t", filled(domain, kib, 7)}});
    // A child takes the message, and ends without dropping it.
    EXPECT_EQ(outcome_of([&] { _exit(is_filled(next(queue).at("t"), 7) ? 3 : 1); }), "status 3");
    domain.check_no_leaks();
    EXPECT_TRUE(is_filled(domain.empty({kib}, uint8), 0xff));
    EXPECT_TRUE(is_filled(domain.zeros({kib}, uint8), 0));
  }).join();
}

TEST(Guard, AnotherFaultOrSignalTakesItsUsualCourse) {
  Child::exec([](Parent&) {
    const Domain domain = open_guarded();
    EXPECT_EQ(outcome_of_write(read_only_page()), "signal 11");
    EXPECT_EQ(outcome_of([] { raise(SIGSEGV); }), "signal 11");

    // This handler mends the fault, as a garbage collector's does.
    struct sigaction action = {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t* info, void*) {
      mprotect(info->si_addr, 1, PROT_READ | PROT_WRITE);
    };
    sigaction(SIGSEGV, &action, nullptr);
    const Tensor guarded = through_catalog(domain, filled(domain, 8, 7));
    EXPECT_EQ(outcome_of_write(read_only_page()), "status 0");
    EXPECT_TRUE(mentions(outcome_of_write(guarded.data()), {"catalog entry", "signal 11"}));
  }).join();
}

TEST(Guard, ALaterHandlerThatPassesSignalsOnRunsOnce) {
  Child::exec([](Parent&) {
    const Domain domain = open_guarded();
    static struct sigaction earlier = {};
    struct sigaction action = {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int number, siginfo_t* info, void* context) {
      if (write(STDERR_FILENO, "later ", 6) == 6) earlier.sa_sigaction(number, info, context);
    };
    sigaction(SIGSEGV, &action, &earlier);
    // The sweep puts the guard's handler in front again.
    EXPECT_TRUE(eventually([&] {
      struct sigaction first = {};
      sigaction(SIGSEGV, nullptr, &first);
      return first.sa_sigaction != action.sa_sigaction;
    }));
    EXPECT_EQ(outcome_of_write(read_only_page()), "later signal 11");
  }).join();
}

TEST(Guard, ItIsOffByDefaultAndRefusesOtherValues) {
  const Domain domain = Domain::open(unique_name(), {.capacity = small_capacity});
  const Tensor own = filled(domain, 8, 7);
  EXPECT_EQ(through_catalog(domain, own).data(), own.data());
  const auto refuse = [](Parent& parent) {
    set_environment("TENSORLEASE_GUARD", "yes");
    const std::string cause = R"(TENSORLEASE_GUARD is "yes", but must be 0 or 1)";
    EXPECT_ERROR(Domain::open(unique_name()), InvalidArgument, cause);
    EXPECT_ERROR(Domain::join(parent.arg(0)), InvalidArgument, cause);
    EXPECT_ERROR(redeem(parent.arg(1)), InvalidArgument, cause);
    set_environment("TENSORLEASE_GUARD", "0");
    EXPECT_TRUE(is_filled(redeem(parent.arg(1)), 7));
  };
  Child::exec(refuse, {domain.name(), domain.ticket(own)}).join();
}

}  // namespace
}  // namespace tensorlease::test
