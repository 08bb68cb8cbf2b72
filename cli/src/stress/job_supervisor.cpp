// SPDX-License-Identifier: Apache-2.0
// Times the kills and the stops of a user's command, watches for a stall, and builds the report.
#include "stress/job_supervisor.hpp"

#include <iostream>

#include "output.hpp"
#include "stress/job_audit.hpp"
#include "stress/random.hpp"

namespace tensorlease::cli {

namespace {

using namespace std::chrono_literals;
using detail::cat;
using Clock = std::chrono::steady_clock;

constexpr Timeout tick_period = 10ms;
constexpr Timeout longest_stop = 500ms;

// The seeded times and victims of one kind of fault. Each kind has a generator of its own, so the
// scheduler cannot change which number goes to which fault.
class Schedule {
 public:
  Schedule(std::uint64_t seed, Timeout mean) : random_(seed), mean_(mean) {}

  // Returns whether the next fault is due.
  bool advance(Timeout elapsed) { return (left_ -= elapsed) <= Timeout{0}; }
  JobMember& choose(std::vector<JobMember>& victims) {
    left_ = up_to(2 * mean_);
    return victims[random_.below(victims.size())];
  }
  Timeout up_to(Timeout most) { return Timeout(random_.below(most.count())); }

 private:
  Random random_;
  Timeout mean_;
  Timeout left_ = up_to(2 * mean_);
};

class JobSupervisor {
 public:
  JobSupervisor(const StressOptions& options, const JobOptions& job)
      : options_(options),
        job_(job),
        domain_(Domain::open(job.domain, {.capacity = options.capacity})) {}

  StressReport run() {
    // A kernel that cannot signal through a pidfd is refused before the command starts.
    Process::self().signal(0);
    job_.start();
    while (!job_.outcome() && !job_.was_interrupted() && !is_stalled() && !is_out_of_time()) tick();
    continue_stopped();
    const bool stalled = !job_.outcome() && is_stalled();
    if (stalled) {
      fail("stall: no channel was used for ", detail::format_duration(patience_.count()), " after ",
           kills_, " kills", describe_queues(domain_.stats()),
           ". If the command may be quiet for so long, raise --patience");
    }
    // An interrupted command has had the signal too, and may be cleaning up.
    const Clock::time_point limit = Clock::now() + patience_;
    while (job_.was_interrupted() && !job_.outcome() && Clock::now() < limit)
      job_.wait(tick_period);

    const bool is_complete = job_.outcome() && !job_.was_interrupted();
    const Leftovers left = is_complete ? await_leftovers() : Leftovers();
    job_.end();
    while (!job_.is_over()) job_.wait(Timeout::max());

    const Outcome outcome = job_.outcome().value();
    if (is_complete && outcome.status() != 0) fail("the command ", outcome.describe());
    if (left.leaked_bytes != 0) fail("leak: ", left.holders);
    if (outcome.started && !job_.was_interrupted() && !stalled) check_coverage();
    report_.interrupted = job_.was_interrupted();
    report_.figures = {{"exit_status", outcome.status()},
                       {"kills", kills_},
                       {"stops", stops_},
                       {"stalls", stalled},
                       {"leaked_bytes", left.leaked_bytes},
                       {"kept_bytes", left.kept_bytes},
                       {"longest_quiet_ms", longest_quiet_ / 1ms},
                       {"peak_members", peak_members_},
                       {"elapsed_ms", running_ / 1ms},
                       {"seed", options_.seed.value()}};
    return report_;
  }

 private:
  template <typename... Parts>
  void fail(const Parts&... parts) {
    report_.failures.push_back(cat(parts...));
  }

  [[nodiscard]] bool is_stalled() const { return quiet_ >= patience_; }
  [[nodiscard]] bool is_out_of_time() const {
    return options_.seconds && in_seconds(running_) >= *options_.seconds;
  }

  void tick() {
    job_.wait(tick_period);
    // Time in which this process was suspended or not scheduled must not count against the command.
    const Clock::time_point before = std::exchange(last_tick_, Clock::now());
    const Timeout elapsed = std::min<Timeout>(last_tick_ - before, 250ms);
    running_ += elapsed;
    if (job_.outcome() || job_.was_interrupted()) return;

    const Stats stats = domain_.stats();
    count_members(stats, elapsed);
    watch_traffic(stats, elapsed);
    if (stopped_) stop_left_ -= elapsed;
    if (stopped_ && stop_left_ <= Timeout{0}) continue_stopped();
    // Stops halt the clock of a stall, so they would put off its verdict.
    const bool may_stop = !stopped_ && quiet_ < patience_ / 4;
    if (may_stop && member_count_ != 0 && stop_schedule_.advance(elapsed)) stop_one(stats);
    // The command must show that it has recovered from one kill before it gets the next.
    const bool may_kill = has_recovered_ && kills_ < options_.kills.value_or(UINT64_MAX);
    if (may_kill && victim_count_ != 0 && kill_schedule_.advance(elapsed)) kill_one(stats);
  }

  // A search reads all of /proc, so it is repeated only after a change, or once a second.
  void count_members(const Stats& stats, Timeout elapsed) {
    std::vector<pid_t> pids(stats.members.size());
    std::ranges::transform(stats.members, pids.begin(), &MemberStats::pid);
    since_search_ += elapsed;
    if (pids == known_pids_ && since_search_ < 1s) return;
    known_pids_ = std::move(pids);
    since_search_ = Timeout{0};
    const std::vector<JobMember> found = members_.find(stats);
    member_count_ = found.size();
    victim_count_ = std::ranges::count(found, false, &JobMember::is_first);
    peak_members_ = std::max(peak_members_, member_count_);
    had_victim_ |= victim_count_ != 0;
  }

  void watch_traffic(const Stats& stats, Timeout elapsed) {
    if (const std::uint64_t now = count_traffic(stats); std::exchange(traffic_, now) != now) {
      quiet_ = Timeout{0};
      has_recovered_ = true;
    } else if (peak_members_ != 0 && !stopped_) {
      longest_quiet_ = std::max(longest_quiet_, quiet_ += elapsed);
    }
    if (peak_members_ == 0 && running_ >= patience_ && !std::exchange(has_warned_, true)) {
      std::cerr << "tensorlease: no process of the command has opened the default domain yet\n";
    }
  }

  void kill_one(const Stats& stats) {
    std::vector<JobMember> victims = members_.find(stats);
    std::erase_if(victims, [](const JobMember& member) { return member.is_first; });
    if (victims.empty()) return;
    const JobMember& victim = kill_schedule_.choose(victims);
    if (!victim.process.signal(SIGKILL)) return;
    std::cerr << cat("tensorlease: kill ", ++kills_, ": pid ", victim.stats.pid, " (",
                     detail::quote(victim.stats.command), ")\n");
    // The victim's last messages are no sign of a recovery.
    job_.wait(tick_period);
    traffic_ = count_traffic(domain_.stats());
    quiet_ = Timeout{0};
    has_recovered_ = false;
  }

  void stop_one(const Stats& stats) {
    std::vector<JobMember> victims = members_.find(stats);
    // A process that somebody else has stopped is not ours to continue.
    std::erase_if(victims, [](const JobMember& member) { return member.process.was_stopped(); });
    if (victims.empty()) return;
    JobMember& victim = stop_schedule_.choose(victims);
    stop_left_ = stop_schedule_.up_to(std::min(interval_ / 2, longest_stop));
    if (!victim.process.signal(SIGSTOP)) return;
    ++stops_;
    stopped_ = std::move(victim.process);
  }

  // If this process dies first, the subreaper continues each process as it ends the job.
  void continue_stopped() {
    if (stopped_) stopped_->signal(SIGCONT);
    stopped_.reset();
  }

  Leftovers await_leftovers() {
    const Clock::time_point limit = Clock::now() + from_seconds(options_.max_recovery);
    for (;; job_.wait(5 * tick_period)) {
      const bool is_last = Clock::now() >= limit;
      Leftovers left = find_leftovers(domain_.stats(), members_);
      if (left.leaked_bytes == 0 || is_last) return left;
    }
  }

  // A run without a fault has shown nothing, so it must not pass.
  void check_coverage() {
    if (peak_members_ == 0) {
      fail(
          "nothing was tested: no process of the command was seen in the domain. It must open "
          "the default domain, which TENSORLEASE_DOMAIN names, and not a domain of its own");
    } else if (options_.with_kills() && !had_victim_) {
      fail(
          "nothing was killed: the only member was the command's first process, which is "
          "spared. Start it with `tensorlease run --restarts N --`, or pass --kills 0");
    } else if ((options_.with_kills() ? kills_ : stops_) == 0) {
      fail("nothing was tested: the command ended before its first fault. Lower --interval");
    }
  }

  const StressOptions& options_;
  const Timeout patience_ = from_seconds(options_.patience);
  const Timeout interval_ = from_seconds(options_.interval);
  Job job_;
  const Domain domain_;
  const JobMembers members_{job_, domain_};
  StressReport report_;
  Clock::time_point last_tick_ = Clock::now();
  Timeout running_{0};

  std::vector<pid_t> known_pids_;
  Timeout since_search_{0};
  std::size_t member_count_ = 0;
  std::size_t victim_count_ = 0;
  std::size_t peak_members_ = 0;
  bool had_victim_ = false;
  bool has_warned_ = false;

  std::uint64_t traffic_ = 0;
  Timeout quiet_{0};
  Timeout longest_quiet_{0};
  bool has_recovered_ = true;

  Schedule kill_schedule_{options_.seed.value(), interval_};
  Schedule stop_schedule_{~options_.seed.value(), interval_ / 2};
  std::uint64_t kills_ = 0;
  std::uint64_t stops_ = 0;
  std::optional<Process> stopped_;
  Timeout stop_left_{0};
};

}  // namespace

StressReport supervise_job(const StressOptions& options, const UserCommand& command,
                           bool output_to_stderr) {
  const JobOptions job{.command = command,
                       .domain = new_domain_name("stress"),
                       .output_to_stderr = output_to_stderr,
                       .keeps_orphans = true};
  return JobSupervisor(options, job).run();
}

}  // namespace tensorlease::cli
