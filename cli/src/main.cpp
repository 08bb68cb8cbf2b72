// SPDX-License-Identifier: Apache-2.0
// Parses the command line of `tensorlease`, and runs the chosen subcommand.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include <charconv>
#include <iostream>

#include "commands.hpp"
#include "tensorlease/core/machine.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::cli {

namespace {

using detail::cat;
using detail::quote;

// Adds a flag that takes a number within a range. CLI11's own conversions would take "-1" for a
// huge count and "nan" for a time.
template <typename Number, typename Target>
void add_number(CLI::App& app, const std::string& flag, Target& target, Number least, Number most,
                const std::string& help) {
  constexpr bool whole = std::is_integral_v<Number>;
  const auto read = [=, &target](const std::string& text) {
    Number number{};
    const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc{} || *rest != '\0' || !(number >= least && number <= most)) {
      std::ostringstream why;
      why << quote(text) << " is not a " << (whole ? "whole number" : "number of seconds")
          << " from " << least << " to " << most;
      throw CLI::ValidationError(flag, why.str());
    }
    target = number;
  };
  auto* option = app.add_option_function<std::string>(flag, read, help);
  option->type_name(whole ? "N" : "SECONDS");
  if constexpr (std::is_same_v<Number, Target>) {
    option->default_str((std::ostringstream() << target).str());
  }
}

template <typename Target>
void add_seconds(CLI::App& app, const std::string& flag, Target& target, const std::string& help) {
  add_number(app, flag, target, 0.01, 604800.0, help);
}

template <typename Target>
void add_size(CLI::App& app, const std::string& flag, Target& target, const std::string& help) {
  const auto read = [flag, &target](const std::string& text) {
    const std::uint64_t size = detail::parse_size(text).value_or(0);
    if (size == 0 || size > std::uint64_t{1} << 40) {
      throw CLI::ValidationError(flag, quote(text) + " is not a size from 1 to 1T, such as 64K");
    }
    target = size;
  };
  auto* option = app.add_option_function<std::string>(flag, read, help)->type_name("SIZE");
  if constexpr (std::is_integral_v<Target>) option->default_str(cat(target));
}

void add_inspect_flags(CLI::App& app, InspectOptions& options) {
  app.add_option("DOMAIN", options.domains,
                 "Names or socket paths. By default, all your domains that are not named by a path")
      ->type_name("");
  add_seconds(app, "--timeout", options.timeout, "How long to wait for a domain's answer");
}

void add_stress_flags(CLI::App& app, StressOptions& options) {
  constexpr std::uint64_t none = 0;
  constexpr std::uint64_t many = 4'000'000'000;
  constexpr std::uint32_t workers = StressOptions::max_workers;
  add_seconds(app, "--seconds", options.seconds, "End after this long");
  add_number(app, "--kills", options.kills, none, many, "End after N kills. With 0, kill nobody");
  add_number(app, "--messages", options.messages, none + 1, many, "End after N deliveries");
  add_number(app, "--seed", options.seed, none, UINT64_MAX, "Seed of every random choice");
  add_number(app, "--producers", options.producers, 1U, workers, "Processes that send");
  add_number(app, "--forwarders", options.forwarders, 0U, workers, "Processes that pass on");
  add_number(app, "--consumers", options.consumers, 1U, workers, "Processes that receive");
  add_number(app, "--threads", options.threads, 1U, StressOptions::max_threads, "In each process");
  add_size(app, "--min-size", options.min_size, "The smallest tensor, in bytes");
  add_size(app, "--max-size", options.max_size, "The largest tensor or payload, such as 4M");
  add_size(app, "--capacity", options.capacity, "The domain's capacity. By default, ample");
  add_seconds(app, "--patience", options.patience, "No progress for this long counts as wedged");
  add_seconds(app, "--max-recovery", options.max_recovery,
              "Fail if a dead member's memory takes longer to be reusable");
  app.add_flag("--cuda", options.cuda, "Put half of the tensors on GPU 0");
  app.add_flag("--cache-only", options.cache_only,
               "Use only caches. Only kills inside their calls count for --kills");
  app.footer(
      "The run ends at the first limit reached, or after 10 s if none is given. It\n"
      "fails if anything is corrupt, duplicated, disordered, lost, leaked, wedged or\n"
      "miscounted.");
  app.callback([&options] {
    if (options.min_size > options.max_size) {
      throw CLI::ValidationError(
          cat("--min-size (", options.min_size, ") is above --max-size (", options.max_size, ")"));
    }
    if (options.workers() > workers) {
      throw CLI::ValidationError(cat(options.workers(),
                                     " processes are asked for, but the limit is ",
                                     StressOptions::max_workers));
    }
  });
}

int run(int argc, char** argv) {
  CLI::App app("Inspect and test tensorlease domains.", "tensorlease");
  app.set_version_flag("--version", "tensorlease " TENSORLEASE_VERSION);
  app.require_subcommand(0, 1);
  app.footer("Exit status: 0 on success, 1 on failure, 2 for a wrong command line.");
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return cat("tensorlease: ", detail::escape(error.what()), "\nRun with --help for the usage.\n");
  });

  bool json = false;
  const auto add_command = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    command.add_flag("--json", json, "Print the result as JSON");
    return command;
  };
  InspectOptions inspect_options;
  StressOptions stress_options;
  CLI::App& ls = add_command("ls", "List your live domains, and who holds their memory");
  add_inspect_flags(ls, inspect_options);
  CLI::App& top = add_command("top", "Watch holders, rates and bottlenecks");
  add_inspect_flags(top, inspect_options);
  add_seconds(top, "--interval", inspect_options.interval,
              "The time over which rates are measured");
  top.add_flag("--once", inspect_options.once, "Print once, as when piped, instead of refreshing");
  const CLI::App& doctor = add_command("doctor", "Check this machine's limits, with remedies");
  CLI::App& stress = add_command("stress", "Kill processes that share tensors, and audit them");
  add_stress_flags(stress, stress_options);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : exit_usage;
  }
  if (ls.parsed()) return run_ls(inspect_options, json);
  if (top.parsed()) return run_top(inspect_options, json);
  if (doctor.parsed()) return run_doctor(json);
  if (stress.parsed()) return run_stress(stress_options, json);
  std::cerr << app.help();
  return exit_usage;
}

}  // namespace

}  // namespace tensorlease::cli

int main(int argc, char** argv) {
  using tensorlease::cli::exit_failed;
  try {
    const int status = tensorlease::cli::run(argc, argv);
    if (std::cout.flush()) return status;
    std::cerr << "tensorlease: cannot write to standard output\n";
  } catch (const std::exception& error) {
    std::cerr << "tensorlease: " << tensorlease::detail::escape(error.what()) << '\n';
  }
  return exit_failed;
}
