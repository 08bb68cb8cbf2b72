// SPDX-License-Identifier: Apache-2.0
#include "stress/supervisor.hpp"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <thread>

#include "output.hpp"
#include "stress/audit.hpp"
#include "stress/nursery.hpp"
#include "stress/routes.hpp"
#include "stress/watch.hpp"
#include "tensorlease/core/region.hpp"
#include "tensorlease/cuda.hpp"

namespace tensorlease::cli {

namespace {

using detail::cat;
using detail::Clock;
using std::chrono::milliseconds;

class Supervisor {
 public:
  Supervisor(Storm& storm, const std::atomic<bool>& interrupted)
      : storm_(storm), interrupted_(interrupted) {}

  StressReport run() {
    std::optional<GpuWork> gpu_work;
    if (options_.cuda) gpu_work.emplace(domain_, board_.gpu);
    maintain_routes();
    nursery_.begin();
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
      // A process may pin any run of chunks, which takes a mapping of its own and the driver's.
      if (options_.cuda)
        allowed.mappings += 4 * end.processes * end.committed_bytes / detail::chunk_size;
      for (std::string& growth : find_growth(allowed, end)) report.failures.push_back(growth);
    }
    if (on_terminal_) std::cerr << "\r\x1b[K";
    if (!inspector_.region().can_punch()) {
      std::cerr << "This system cannot punch holes, so free pages do not count as leaked.\n";
    }
    return report;
  }

 private:
  [[nodiscard]] bool is_broken() const { return board_.wedged != 0 || board_.errors != 0; }
  [[nodiscard]] bool must_end() const { return interrupted_ || is_broken(); }

  // How far the storm is towards the nearest of its limits.
  [[nodiscard]] double progress() const {
    const auto share = [](std::uint64_t count, std::optional<std::uint64_t> limit) {
      return limit.value_or(0) == 0 ? 0 : static_cast<double>(count) / static_cast<double>(*limit);
    };
    if (storm_.ledger.is_nearly_full()) return 1;
    return std::max({options_.seconds ? in_seconds(running_) / *options_.seconds : 0,
                     share(board_.kills, options_.kills),
                     share(storm_.ledger.delivered(), options_.messages)});
  }

  void run_until(double share) {
    board_.phase = Phase::running;
    while (!must_end() && progress() < share) tick();
  }

  // Measures with every worker present and at rest, so that two measurements compare.
  Resources pause() {
    board_.phase = Phase::paused;
    const auto is_parked = [this](Seat& seat) {
      return seat.death == Death::none &&
             std::ranges::all_of(storm_.lanes_of(seat),
                                 [](Lane& lane) { return lane.activity == Activity::parked; });
    };
    while (!must_end() && !std::ranges::all_of(storm_.seats, is_parked)) tick();
    peak_members_ = std::max(peak_members_, inspector_.live_members());

    Resources resources{.registry_bytes = inspector_.region().registry_bytes(),
                        .committed_bytes = inspector_.region().committed_bytes()};
    resources.add_process(getpid());
    for (const Seat& seat : storm_.seats) resources.add_process(seat.pid);
    return resources;
  }

  void finish() {
    board_.phase = Phase::finishing;
    for (Timeout waited{0}; !nursery_.has_ended(); waited += tick()) {
      if (waited < patience_) continue;
      storm_.blame(board_.wedged, "the workers did not finish");
      nursery_.kill();
    }
    tick();
    while (recoveries_.is_waiting()) tick();
  }

  // Sleeps a little and does the routine work. Returns the time that it counted.
  Timeout tick() {
    std::this_thread::sleep_for(milliseconds(4));
    // While this process is suspended, or gets no turn, the others deserve no blame.
    const Clock::time_point before = std::exchange(last_tick_, Clock::now());
    const Timeout elapsed = std::min<Timeout>(last_tick_ - before, milliseconds(250));
    if (board_.phase == Phase::running) running_ += elapsed;
    if (board_.phase != Phase::finishing) watch_progress(elapsed);

    for (; board_.graves_seen < board_.graves_dug; ++board_.graves_seen) {
      recoveries_.add(board_.graves.at(board_.graves_seen % board_.graves.size()));
    }
    if (recoveries_.poll(inspector_.region(), patience_) != 0) {
      storm_.blame(board_.wedged, "a dead member's memory did not become reusable");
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
        storm_.blame_exception();
      }
    }
  }

  void watch_progress(Timeout elapsed) {
    if (nursery_.has_ended()) storm_.blame(board_.errors, "the workers' parent has ended");
    auto watchdog = lane_watchdogs_.begin();
    for (Seat& seat : storm_.seats) {
      for (const Lane& lane : storm_.lanes_of(seat)) {
        if ((watchdog++)->barks(lane.beats, elapsed, patience_)) {
          storm_.blame(board_.wedged, cat("a thread of pid ", seat.pid.load(), " is stuck"));
        }
      }
    }
    if (board_.phase != Phase::running) return;
    for (std::size_t route = 0; route < routes_.size(); ++route) {
      if (route_watchdogs_.at(route).barks(storm_.ledger.delivered(route), elapsed, patience_)) {
        storm_.blame(board_.wedged, cat("nothing passes through ", routes_[route]->name()));
      }
    }
  }

  void show_progress() {
    if (running_ < next_progress_) return;
    next_progress_ = running_ + milliseconds(on_terminal_ ? 200 : 5000);
    std::cerr << cat(on_terminal_ ? "\r\x1b[K" : "", running_ / std::chrono::seconds(1),
                     " s: ", board_.kills.load(), " kills, ", storm_.ledger.delivered(),
                     " messages, ", board_.corrupt.load(), " corrupt, ", storm_.ledger.duplicated(),
                     " duplicated", on_terminal_ ? "" : "\n");
  }

  // Takes what is left, and shows that the route still works.
  void drain(Route& route) {
    Lane lane{};
    Actor actor{StressOptions::max_workers, lane, Random(0), Timeout{0}, storm_.thread_count() - 1};
    const auto take_all = [&] {
      detail::Deadline deadline(patience_);
      std::uint64_t count = 0;
      while (!deadline.passed() && route.receive(actor)) ++count;
      return count;
    };
    take_all();
    Cargo cargo;
    cargo.emplace_back(domain_, 1, 0, board_.corrupt);
    if (!route.send(actor, cargo) || take_all() == 0) {
      storm_.blame(board_.wedged, cat("nothing passes through ", route.name(), " at the end"));
    }
    route.let_go();
  }

  // Holds are counted while the queues, topics and scopes exist, since ending one drops its holds
  // whether or not they were leaked. The heap is measured after that.
  std::uint64_t measure_leak(StressReport& report) {
    for (const std::unique_ptr<Route>& route : routes_) drain(*route);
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
    std::uint64_t unfreed = inspector_.leaked_bytes();
    for (int tries = 0; unfreed != 0 && tries < 10; ++tries) {
      std::this_thread::sleep_for(milliseconds(50));
      unfreed = inspector_.leaked_bytes();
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
      storm_.blame(board_.errors, error.what());
      report.failures.push_back(cat("the audit could not finish: ", error.what()));
    }
    const Ledger::Totals totals = storm_.ledger.settle();
    const Figures faults{{"corrupt", board_.corrupt},       {"duplicated", totals.duplicated},
                         {"disordered", board_.disordered}, {"lost", totals.lost + board_.vanished},
                         {"leaked_bytes", leaked},          {"wedged", board_.wedged},
                         {"errors", board_.errors}};
    for (const auto& [name, count] : faults) {
      if (count != 0) report.failures.push_back(cat(name, " is ", count));
    }
    if (board_.has_trouble) report.failures.push_back("first: " + read_text(board_.first_trouble));
    if (milliseconds(recoveries_.longest()) > from_seconds(options_.max_recovery)) {
      report.failures.push_back(cat("a recovery took ", recoveries_.longest(), " ms"));
    }

    const auto kills_while = [this](Activity activity) {
      return board_.kills_while.at(static_cast<std::size_t>(activity)).load();
    };
    report.figures = {{"kills", board_.kills}, {"messages", totals.delivered}};
    report.figures.insert(report.figures.end(), faults.begin(), faults.end());
    report.figures.insert(report.figures.end(),
                          {{"recovery_median_ms", recoveries_.median()},
                           {"recovery_max_ms", recoveries_.longest()},
                           {"kills_in_windows", board_.kills_in_windows},
                           {"windows_with_kills", board_.windows_with_kills},
                           {"kills_while_joining", kills_while(Activity::joining)},
                           {"kills_while_forking", kills_while(Activity::forking)},
                           {"kills_while_trimming", kills_while(Activity::trimming)},
                           {"killed_taking", totals.killed_taking},
                           {"died_with_receiver", totals.died_with_receiver},
                           {"topic_deliveries", board_.topic_deliveries},
                           {"catalog_reads", board_.catalog_reads},
                           {"stops", board_.stops},
                           {"stops_in_windows", board_.stops_in_windows},
                           {"forks", board_.forks},
                           {"trims", board_.trims},
                           {"out_of_memory", board_.out_of_memory},
                           {"peak_members", peak_members_},
                           {"elapsed_ms", running_ / milliseconds(1)},
                           {"seed", options_.seed.value()}});
    if (options_.cuda) {
      report.figures.insert(report.figures.end(), {{"gpu_checks", board_.gpu.checked},
                                                   {"gpu_abandoned", board_.gpu.abandoned}});
    }
    return report;
  }

  Storm& storm_;
  const std::atomic<bool>& interrupted_;
  const StressOptions& options_ = storm_.options;
  Board& board_ = storm_.board.front();
  const Timeout patience_ = from_seconds(options_.patience);
  const bool on_terminal_ = is_terminal(STDERR_FILENO);

  Nursery nursery_{storm_};
  Domain domain_ =
      Domain::open(storm_.domain_name, {.capacity = options_.capacity, .timeout = patience_});
  Inspector inspector_{domain_};
  Routes routes_ = open_routes(storm_, domain_);

  std::vector<Watchdog> lane_watchdogs_{options_.workers() * options_.threads};
  std::array<Watchdog, Ledger::max_routes> route_watchdogs_;
  Recoveries recoveries_;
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
