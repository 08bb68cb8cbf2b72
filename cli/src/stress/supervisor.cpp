// SPDX-License-Identifier: Apache-2.0
// Steps a storm through its phases, checks its progress, and builds its report.
#include "stress/supervisor.hpp"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <thread>

#include "output.hpp"
#include "stress/audit.hpp"
#include "stress/monitors.hpp"
#include "stress/routes.hpp"
#include "stress/spawner.hpp"
#include "tensorlease/cuda.hpp"

namespace tensorlease::cli {

namespace {

class Supervisor {
 public:
  Supervisor(Storm& storm, const std::atomic<bool>& interrupted)
      : storm_(storm), interrupted_(interrupted) {}

  StressReport run() {
    std::optional<GpuMode> gpu_mode;
    if (options_.cuda) gpu_mode.emplace(domain_, shared_.gpu);
    maintain_routes();
    pause();
    run_until(0.25);
    const Resources early = pause();
    run_until(1);
    const Resources end = pause();
    const bool complete = !must_end();
    finish();

    StressReport report = audit();
    report.early = early.figures();
    report.end = end.figures();
    if (complete && !options_.with_kills()) {
      Resources allowed = early;
      // A process may pin any run of chunks, and each run takes a mapping of ours and one of the
      // driver's.
      if (options_.cuda)
        allowed.mappings += 4 * end.processes * end.committed_bytes / detail::chunk_size;
      for (std::string& growth : find_growth(allowed, end)) report.failures.push_back(growth);
    }
    if (on_terminal_) std::cerr << "\r\x1b[K";
    if (!auditor_.region().can_punch()) {
      std::cerr << "This system cannot punch holes, so free pages do not count as leaked.\n";
    }
    return report;
  }

 private:
  [[nodiscard]] bool must_end() const {
    return interrupted_ || shared_.wedged + shared_.errors != 0;
  }

  // Returns how far the storm is, from 0 to 1, towards the nearest of its limits.
  [[nodiscard]] double progress() const {
    const auto share = [](std::uint64_t count, std::optional<std::uint64_t> limit) {
      return limit.value_or(0) == 0 ? 0 : static_cast<double>(count) / static_cast<double>(*limit);
    };
    if (storm_.deliveries.is_nearly_full()) return 1;
    return std::max(
        {options_.seconds ? in_seconds(running_) / *options_.seconds : 0,
         share(options_.cache_only ? shared_.kills_in_caches : shared_.kills, options_.kills),
         share(storm_.deliveries.delivered(), options_.messages)});
  }

  void run_until(double share) {
    shared_.phase = Phase::running;
    while (!must_end() && progress() < share) tick();
  }

  // Pauses the storm and measures it with every worker present and at rest, so that two
  // measurements can be compared.
  Resources pause() {
    shared_.phase = Phase::paused;
    const auto is_paused = [](ThreadState& thread) { return thread.activity == Activity::paused; };
    const auto is_at_rest = [&](WorkerState& worker) {
      return worker.kill_method == KillMethod::none &&
             std::ranges::all_of(storm_.threads_of(worker), is_paused);
    };
    while (!must_end() && !std::ranges::all_of(storm_.workers, is_at_rest)) tick();
    peak_members_ = std::max(peak_members_, auditor_.live_members());

    Resources resources{.registry_bytes = auditor_.region().registry_bytes(),
                        .committed_bytes = auditor_.region().committed_bytes()};
    resources.add_process(getpid());
    for (const WorkerState& worker : storm_.workers) resources.add_process(worker.pid);
    return resources;
  }

  void finish() {
    shared_.phase = Phase::finishing;
    for (Timeout waited{0}; !spawner_.has_ended(); waited += tick()) {
      if (waited < patience_) continue;
      storm_.fail(shared_.wedged, "the workers did not finish");
      spawner_.kill();
    }
    tick();
    while (recoveries_.is_waiting()) tick();
  }

  // Sleeps a little and does the routine work. Returns the time to count against deadlines.
  Timeout tick() {
    std::this_thread::sleep_for(milliseconds(4));
    // Time in which this process was suspended or not scheduled must not count against the others.
    const Clock::time_point before = std::exchange(last_tick_, Clock::now());
    const Timeout elapsed = std::min<Timeout>(last_tick_ - before, milliseconds(250));
    if (shared_.phase == Phase::running) running_ += elapsed;
    if (shared_.phase != Phase::finishing) check_progress(elapsed);

    for (; shared_.killed_begin < shared_.killed_end; ++shared_.killed_begin) {
      recoveries_.add(shared_.killed.at(shared_.killed_begin % shared_.killed.size()));
    }
    if (recoveries_.poll(auditor_.region(), patience_) != 0) {
      storm_.fail(shared_.wedged, "a dead member's memory did not become reusable");
    }
    maintain_routes();
    show_progress();
    return elapsed;
  }

  void maintain_routes() {
    for (const std::unique_ptr<Route>& route : routes_) {
      try {
        route->maintain();
      } catch (const Error&) {
        storm_.record_exception();
      }
    }
  }

  void check_progress(Timeout elapsed) {
    if (spawner_.has_ended()) storm_.fail(shared_.errors, "the workers' parent has ended");
    auto watchdog = thread_watchdogs_.begin();
    for (WorkerState& worker : storm_.workers) {
      for (const ThreadState& thread : storm_.threads_of(worker)) {
        if ((watchdog++)->has_stalled(thread.steps, elapsed, patience_)) {
          storm_.fail(shared_.wedged, "a thread of pid ", worker.pid.load(), " is stuck");
        }
      }
    }
    if (shared_.phase != Phase::running) return;
    for (std::size_t route = 0; route < routes_.size(); ++route) {
      if (route_watchdogs_.at(route).has_stalled(storm_.deliveries.delivered(route), elapsed,
                                                 patience_)) {
        storm_.fail(shared_.wedged, "nothing passes through ", routes_[route]->name());
      }
    }
  }

  void show_progress() {
    if (running_ < next_progress_) return;
    next_progress_ = running_ + milliseconds(on_terminal_ ? 200 : 5000);
    std::cerr << cat(on_terminal_ ? "\r\x1b[K" : "", running_ / std::chrono::seconds(1),
                     " s: ", shared_.kills.load(), " kills, ", storm_.deliveries.delivered(),
                     " messages, ", shared_.corrupt.load(), " corrupt, ",
                     storm_.deliveries.duplicated(), " duplicated", on_terminal_ ? "" : "\n");
  }

  // Holds are counted while the channels and scopes exist, since ending such an object drops
  // its holds whether or not they were leaked. The heap is measured after that.
  std::uint64_t measure_leak(StressReport& report) {
    for (const std::unique_ptr<Route>& route : routes_) {
      ThreadState thread{};
      RouteUser user{StressOptions::max_workers, thread, Random(0), Timeout{0},
                     storm_.thread_count() - 1};
      route->drain(user);
    }
    domain_.trim();
    std::uint64_t held = 0;
    try {
      domain_.check_no_leaks(from_seconds(options_.max_recovery));
    } catch (const LeakError& error) {
      held = domain_.stats().held.bytes + domain_.stats().device_held.bytes;
      report.failures.emplace_back(error.what());
    }
    for (const std::unique_ptr<Route>& route : routes_) route->remove();
    routes_.clear();
    if (options_.cuda) {
      // The workers that have just left are in quarantine, with their blocks and pins.
      detail::Deadline deadline(patience_);
      while (domain_.stats().members.size() > 1 && !deadline.passed()) tick();
      cuda::collect(domain_, patience_);
      held += domain_.stats().device_mapped.bytes;
    }

    // This process's own sweep may be in the middle of giving memory back.
    std::uint64_t unfreed = auditor_.leaked_bytes();
    for (int tries = 0; unfreed != 0 && tries < 10; ++tries) {
      std::this_thread::sleep_for(milliseconds(50));
      unfreed = auditor_.leaked_bytes();
    }
    return std::max(held, unfreed);
  }

  StressReport audit() {
    StressReport report;
    report.interrupted = interrupted_;
    std::uint64_t leaked = 0;
    try {
      leaked = measure_leak(report);
    } catch (const Error& error) {
      storm_.fail(shared_.errors, error.what());
      report.failures.push_back(cat("the audit could not finish: ", error.what()));
    }
    const DeliveryTable::Totals totals = storm_.deliveries.totals();
    const Figures failures{{"corrupt", shared_.corrupt},
                           {"duplicated", totals.duplicated + shared_.computed_twice},
                           {"disordered", shared_.disordered},
                           {"lost", totals.lost + shared_.missing},
                           {"leaked_bytes", leaked},
                           {"wedged", shared_.wedged},
                           {"miscounted", shared_.miscounted},
                           {"errors", shared_.errors}};
    for (const auto& [name, count] : failures) {
      if (count != 0) report.failures.push_back(cat(name, " is ", count));
    }
    if (shared_.has_failure)
      report.failures.push_back("first: " + read_text(shared_.first_failure));
    if (milliseconds(recoveries_.longest()) > from_seconds(options_.max_recovery)) {
      report.failures.push_back(cat("a recovery took ", recoveries_.longest(), " ms"));
    }

    const auto kills_while = [this](Activity activity) {
      return shared_.kills_while.at(static_cast<std::size_t>(activity)).load();
    };
    report.figures = {{"kills", shared_.kills}, {"messages", totals.delivered}};
    report.figures.insert(report.figures.end(), failures.begin(), failures.end());
    report.figures.insert(report.figures.end(),
                          {{"recovery_median_ms", recoveries_.median()},
                           {"recovery_max_ms", recoveries_.longest()},
                           {"kills_in_windows", shared_.kills_in_windows},
                           {"windows_with_kills", shared_.windows_with_kills},
                           {"kills_while_joining", kills_while(Activity::joining)},
                           {"kills_while_forking", kills_while(Activity::forking)},
                           {"kills_while_trimming", kills_while(Activity::trimming)},
                           {"kills_in_caches", shared_.kills_in_caches},
                           {"kills_while_reading", kills_while(Activity::reading)},
                           {"kills_while_filling", kills_while(Activity::filling)},
                           {"kills_while_evicting", kills_while(Activity::evicting)},
                           {"kills_while_computing", kills_while(Activity::computing)},
                           {"kills_while_removing", kills_while(Activity::removing)},
                           {"killed_taking", totals.killed_taking},
                           {"died_with_receiver", totals.died_with_receiver},
                           {"topic_deliveries", shared_.topic_deliveries},
                           {"catalog_reads", shared_.catalog_reads},
                           {"cache_hits", shared_.cache_hits},
                           {"cache_evictions", shared_.cache_evictions},
                           {"cache_rejections", shared_.cache_rejections},
                           {"cache_takeovers", shared_.cache_takeovers},
                           {"stops", shared_.stops},
                           {"stops_in_windows", shared_.stops_in_windows},
                           {"forks", shared_.forks},
                           {"trims", shared_.trims},
                           {"out_of_memory", shared_.out_of_memory},
                           {"peak_members", peak_members_},
                           {"elapsed_ms", running_ / milliseconds(1)},
                           {"seed", options_.seed.value()}});
    if (options_.cuda) {
      report.figures.insert(report.figures.end(), {{"gpu_checks", shared_.gpu.checked},
                                                   {"gpu_abandoned", shared_.gpu.abandoned}});
    }
    return report;
  }

  Storm& storm_;
  const std::atomic<bool>& interrupted_;
  const StressOptions& options_ = storm_.options;
  SharedState& shared_ = storm_.shared.front();
  const Timeout patience_ = from_seconds(options_.patience);
  const bool on_terminal_ = is_terminal(STDERR_FILENO);

  Spawner spawner_{storm_};
  Domain domain_ =
      Domain::open(storm_.domain_name, {.capacity = options_.capacity, .timeout = patience_});
  DomainAuditor auditor_{domain_};
  Routes routes_ = open_routes(storm_, domain_);

  std::vector<Watchdog> thread_watchdogs_{options_.workers() * options_.threads};
  std::array<Watchdog, DeliveryTable::max_routes> route_watchdogs_;
  RecoveryTimer recoveries_;
  Clock::time_point last_tick_ = Clock::now();
  Timeout running_{0};
  Timeout next_progress_ = milliseconds(200);
  std::uint64_t peak_members_ = 0;
};

}  // namespace

StressReport supervise(const StressOptions& options, const std::atomic<bool>& interrupted) {
  Storm storm(options);
  storm.domain_name = cat("stress-", getpid(), "-", detail::hex(detail::random_bytes(4)));
  return Supervisor(storm, interrupted).run();
}

}  // namespace tensorlease::cli
