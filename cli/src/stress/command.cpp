// SPDX-License-Identifier: Apache-2.0
// The `stress` subcommand, which fills in defaults, runs a storm or a job, and prints the report.
#include <csignal>
#include <iostream>
#include <random>

#include "commands.hpp"
#include "json.hpp"
#include "output.hpp"
#include "stress/job_supervisor.hpp"
#include "stress/supervisor.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/cuda.hpp"

namespace tensorlease::cli {

namespace {

using detail::cat;

constexpr int exit_interrupted = 130;
constexpr std::uint64_t default_kills_in_job = 10;

std::atomic<bool> signalled;

void fill_in_defaults(StressOptions& options) {
  if (!options.seconds && !options.messages && options.kills.value_or(0) == 0) options.seconds = 10;
  if (!options.seed) options.seed = std::random_device()();
  if (!options.capacity) {
    // Leave room for the queues' backlogs and for what each thread keeps, all at the largest size.
    const std::uint64_t tensors = 1024 + 16 * options.workers() * options.threads;
    options.capacity = (std::uint64_t{64} << 20) + tensors * options.max_size;
  }
}

std::string describe(const StressReport& report) {
  std::vector<Row> figures;
  for (const auto& [name, value] : report.figures) figures.push_back({cat(name), cat(value)});
  std::vector<Row> resources{{"", "early", "end"}};
  for (std::size_t i = 0; i < report.early.size(); ++i) {
    resources.push_back(
        {cat(report.early[i].first), cat(report.early[i].second), cat(report.end[i].second)});
  }
  std::string text = cat(format_table(figures, "lr"), "\n");
  if (!report.early.empty()) text += cat(format_table(resources, "lrr"), "\n");
  for (const std::string& failure : report.failures) {
    text += cat(paint("FAILED", Colour::red), ": ", detail::escape(failure), "\n");
  }
  if (report.failures.empty()) {
    text += cat(paint("passed", Colour::green), report.interrupted ? " until interrupted\n" : "\n");
  }
  return text;
}

// Prints the report, and returns the exit status.
int print(const StressReport& report, bool json) {
  std::cout << (json ? to_json(report) : describe(report));
  if (!report.failures.empty()) return exit_failed;
  return report.interrupted ? exit_interrupted : 0;
}

}  // namespace

int run_stress(StressOptions options, bool json) {
  fill_in_defaults(options);
  // Counting does not initialise CUDA, so the workers can still use it. If there is no device,
  // `driver_info` throws the reason.
  if (options.cuda && cuda::device_count() == 0) static_cast<void>(cuda::driver_info());
  // The first signal ends the storm with a report, and a second signal ends this process.
  struct sigaction action {};
  action.sa_handler = [](int) { signalled = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);

  return print(supervise(options, signalled), json);
}

int run_stress(StressOptions options, const UserCommand& command, bool json) {
  if (!options.seconds && !options.kills) options.kills = default_kills_in_job;
  if (!options.seed) options.seed = std::random_device()();
  return print(supervise_job(options, command, json), json);
}

}  // namespace tensorlease::cli
