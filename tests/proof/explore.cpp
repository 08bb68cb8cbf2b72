// SPDX-License-Identifier: Apache-2.0
// Runs a scenario once for each point at which its victim can be killed or stopped.
#include "proof/explore.hpp"

#include <dlfcn.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <iostream>
#include <map>
#include <sstream>

#include "cache/cache_state.hpp"
#include "proof/audit.hpp"
#include "proof/tracee.hpp"
#include "topic/log.hpp"

namespace {
bool clock_is_fake = false;
}

// A second passes with each read of the fake clock. So a run takes the same path however slowly it
// is stepped, and a wait for a stopped member is soon over.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's names are reserved
extern "C" [[gnu::visibility("default")]] int clock_gettime(clockid_t id, timespec* time) noexcept {
  if (!clock_is_fake) return static_cast<int>(syscall(SYS_clock_gettime, id, time));
  static time_t seconds = 0;
  *time = {++seconds, 0};
  return 0;
}

// Futex waits return at once: only one member runs at a time, so nobody could wake a sleeper.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names
extern "C" long __real_syscall(long number, ...);
extern "C" long __wrap_syscall(long number, long a, long b, long c, long d, long e, long f) {
  if (clock_is_fake && number == SYS_futex && static_cast<int>(b) == FUTEX_WAIT) return 0;
  return __real_syscall(number, a, b, c, d, e, f);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace tensorlease::test {

using namespace detail;

namespace {

constexpr unsigned seconds_per_run = 60;

// Sets this process up for many short runs.
class SteppingMode {
 public:
  SteppingMode() {
    prctl(PR_SET_CHILD_SUBREAPER, 1);  // This process adopts the victim's children.
    // Tracer and tracee take turns, which is several times faster on one processor.
    sched_getaffinity(0, sizeof processors_, &processors_);
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    clock_is_fake = true;
  }
  ~SteppingMode() {
    clock_is_fake = false;
    alarm(0);
    sched_setaffinity(0, sizeof processors_, &processors_);
  }
  SteppingMode(const SteppingMode&) = delete;
  SteppingMode& operator=(const SteppingMode&) = delete;

 private:
  cpu_set_t processors_{};
};

// This class is one run of a scenario. It starts with the victim about to act.
class Run {
 public:
  explicit Run(const Scenario& scenario)
      : survivor_(scenario.chunks * chunk_size, scenario.queue, scenario.topic, scenario.cache),
        victim({region().base(), Geometry(region().capacity()).file_size}, [&] {
          Actor& actor = survivor_;
          scenario.prepare(actor);
          Tracee::pause();
          scenario.act(actor);
          Tracee::pause();
          if (actor.is_subscribed()) actor.read_to_the_end();
          actor.check_held();
        }) {
    alarm(seconds_per_run);
    scenario.arrange(survivor_);
  }

  /// Lets the survivor's next operations meet whatever the victim left.
  void recover_by_use() {
    survivor_.check_deliveries();
    audit_structure(context());
    survivor_.overwrite_free_memory();
    audit_to_the_end();
  }

  /// Leaves recovery to the periodic sweep, with all messages and tickets still waiting.
  void recover_by_sweep() {
    // The first sweep may only find out that another member did the previous sweep.
    survivor_.member().sweep();
    survivor_.member().sweep();
    audit_recovered(context());
    survivor_.overwrite_free_memory();
    survivor_.check_deliveries();
    audit_to_the_end();
  }

  [[nodiscard]] Actor& survivor() { return survivor_; }

  void race(const Script& rival) {
    try {
      rival(survivor_);
    } catch (const TimeoutError&) {
      require(victim_may_delay(), "the stopped member delayed an operation that it was not in");
    }
  }

  /// Finishes a run whose victim has acted, and still holds what it got.
  void let_victim_finish() {
    survivor_.abandon_claim();
    survivor_.overwrite_free_memory();
    audit_recovered(context());
    victim.run_to_exit();
    survivor_.check_deliveries();
    audit_to_the_end();
  }

 private:
  [[nodiscard]] const Region& region() const { return survivor_.member().region(); }
  [[nodiscard]] Context context() const { return survivor_.member().context(); }

  [[nodiscard]] bool victim_may_delay() const {
    return region().header->lock.load() || has_writer(region()) || has_claim(region()) ||
           std::ranges::any_of(region().chunks, [](Chunk& chunk) {
             return chunk.state.load().kind() == HoldWord::Kind::member;
           });
  }

  void audit_to_the_end() {
    survivor_.check_held();
    survivor_.finish();
    survivor_.member().trim();
    audit_empty(context());
  }

  Actor survivor_;

 public:
  Tracee victim;
};

// Returns whether the step touches only what never changes, what is only displayed, or what nobody
// reads without the cold lock. A stop before such a step is the same as a stop before the next
// step.
bool is_private(const Step& step, const Geometry& geometry, bool has_log) {
  if (step.kind == Step::Kind::system_call) return false;
  const std::uint64_t at = step.detail;
  const auto within = [at](std::uint64_t begin, std::uint64_t end) {
    return begin <= at && at < end;
  };
  // A scenario's log has the named object after those of the domain, the queue and the scope.
  const std::uint64_t log =
      geometry.objects + 3 * sizeof(ObjectRecord) + offsetof(ObjectRecord, body);
  return within(0, sizeof(Header::Identity)) ||
         (has_log && within(log, log + offsetof(LogBody, closed))) ||
         within(offsetof(Header, pools), sizeof(Header)) ||
         within(geometry.extents, geometry.heap) ||
         (within(geometry.members, geometry.chunks) &&
          (at - geometry.members) % sizeof(MemberRecord) >= offsetof(MemberRecord, pid));
}

// Returns whether the step is in the middle of a spin. A stop there is the same as a stop at the
// spin's start.
bool only_spins(std::span<const Step> steps, std::size_t index) {
  const auto rereads = [&](std::size_t other) {
    return other < steps.size() && steps[other].kind == Step::Kind::read &&
           steps[other].detail == steps[index].detail;
  };
  return rereads(index - 2) && rereads(index - 1) && rereads(index) && rereads(index + 1);
}

// Leaves out steps of a cache's scenario, which would otherwise take several times as long:
//
// - the filling of a journal entry, which counts only once the journal's length covers it;
// - reads by the lock's holder of what only a lock's holder writes, or of a hint for eviction;
// - all but the first, middle and last passes of a long loop over a cache's table.
void thin_out(std::vector<Step>& steps, const Actor& actor) {
  constexpr std::uint32_t long_loop = 32;
  const CacheTable& table = CacheAccess::state_of(actor.cache()).table();
  const Region& region = table.region;
  std::map<std::uint64_t, std::uint32_t> last_pass;
  for (const Step& step : steps) last_pass[step.address] = step.earlier_hits;

  std::vector<Step> kept;
  bool has_lock = false;
  for (const Step& step : steps) {
    const auto touches = [&](const auto& field) {
      return step.kind != Step::Kind::system_call &&
             step.detail - region.offset_of(&field) < sizeof field;
    };
    const bool in_heap =
        step.kind != Step::Kind::system_call && step.detail >= region.offset_of(region.heap);
    // A CAS of the lock may fail, but only the lock's holder goes on to the journal.
    if (touches(region.header->lock)) has_lock = false;
    if (touches(region.header->journal)) has_lock = true;
    if (touches(region.header->journal.undo)) continue;
    if (has_lock && step.kind == Step::Kind::read && (in_heap || touches(table.body)) &&
        !touches(table.control.claims)) {
      continue;
    }
    const std::uint32_t last = last_pass[step.address];
    const std::uint32_t pass = step.earlier_hits;
    if (in_heap && last >= long_loop && pass != 0 && pass != last / 2 && pass != last) continue;
    kept.push_back(step);
  }
  steps = std::move(kept);
}

std::string describe(const Step* step) {
  if (step == nullptr) return "at the end";
  Dl_info module{};
  dladdr(reinterpret_cast<void*>(step->address), &module);
  std::ostringstream text;
  text << (step->kind == Step::Kind::system_call ? "before system call " : "before touching byte ")
       << step->detail << ", on pass " << step->earlier_hits + 1 << " of " << module.dli_fname
       << "+0x" << std::hex << step->address - reinterpret_cast<std::uint64_t>(module.dli_fbase);
  return text.str();
}

// Runs a new victim to `step`, or to the end of its act if `step` is null, and calls `go_on` there.
void interrupt(const Scenario& scenario, const Step* step, const char* how,
               const std::function<void(Run&)>& go_on) {
  try {
    Run run(scenario);
    step != nullptr ? run.victim.run_to(*step) : run.victim.run_to_pause();
    go_on(run);
  } catch (const std::exception& error) {
    throw Violation(cat(how, " ", describe(step), ": ", error.what()));
  }
}

void kill_at(const Scenario& scenario, const Step* step) {
  for (const auto recover : {&Run::recover_by_use, &Run::recover_by_sweep}) {
    interrupt(scenario, step, "killed", [recover](Run& run) {
      run.victim.kill();
      (run.*recover)();
    });
  }
}

void stop_at(const Scenario& scenario, const Step* step) {
  interrupt(scenario, step, "stopped", [&](Run& run) {
    run.race(scenario.rival);
    if (step != nullptr) run.victim.run_to_pause();
    run.let_victim_finish();
  });
}

}  // namespace

void explore(const Scenario& scenario) {
  const SteppingMode mode;
  // These two runs come first because they also fill the caches that each victim inherits.
  kill_at(scenario, nullptr);
  stop_at(scenario, nullptr);
  bool has_log = false;
  const Recording recording = [&] {
    Run run(scenario);
    Recording steps = run.victim.record();
    has_log = run.survivor().has_log();
    if (scenario.cache) thin_out(steps.steps, run.survivor());
    scenario.confirm(run.survivor());
    run.let_victim_finish();
    return steps;
  }();

  const Geometry geometry(scenario.chunks * chunk_size);
  int kills = 1;
  int stops = 1;
  for (std::size_t index = 0; index < recording.steps.size(); ++index) {
    const Step& step = recording.steps[index];
    if (step.kind != Step::Kind::read) {
      kill_at(scenario, &step);
      ++kills;
    }
    if (!is_private(step, geometry, has_log) && !only_spins(recording.steps, index)) {
      stop_at(scenario, &step);
      ++stops;
    }
  }
  require(kills > 1, "the victim changed nothing");
  std::cout << recording.instructions << " instructions, " << kills << " kill points, " << stops
            << " stop points\n";
}

}  // namespace tensorlease::test
