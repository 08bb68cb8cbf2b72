// SPDX-License-Identifier: Apache-2.0
// Parses the command line of `tensorlease`, and runs the chosen subcommand.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include <algorithm>
#include <iostream>

#include "commands.hpp"
#include "number_flags.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::cli {

namespace {

using detail::cat;

constexpr std::uint64_t none = 0;
constexpr std::uint64_t many = 4'000'000'000;

void add_inspect_flags(CLI::App& app, InspectOptions& options) {
  app.add_option("DOMAIN", options.domains,
                 "Names or socket paths. By default, all your domains that are not named by a path")
      ->type_name("");
  add_seconds(app, "--timeout", options.timeout, "How long to wait for a domain's answer");
}

// Refuses the flags that belong to the other form of `stress`.
void check_stress_form(const CLI::App& app, const std::optional<UserCommand>& command) {
  if (!command) {
    if (app.count("--interval") == 0) return;
    throw CLI::ValidationError("--interval needs a command, after --");
  }
  if (command->words.empty()) throw CLI::ValidationError("a command must follow --");
  for (const char* flag : {"--messages", "--producers", "--forwarders", "--consumers", "--threads",
                           "--min-size", "--max-size", "--cuda", "--cache-only"}) {
    if (app.count(flag) != 0) throw CLI::ValidationError(cat(flag, " does not apply to a command"));
  }
}

void add_stress_flags(CLI::App& app, StressOptions& options,
                      const std::optional<UserCommand>& command) {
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
  add_seconds(app, "--interval", options.interval, "With a command, the mean time between kills");
  app.add_flag("--cuda", options.cuda, "Put half of the tensors on GPU 0");
  app.add_flag("--cache-only", options.cache_only,
               "Use only caches. Only kills inside their calls count for --kills");
  app.footer(
      "The run ends at the first limit reached, or after 10 s if none is given. It\n"
      "fails if anything is corrupt, duplicated, disordered, lost, leaked, wedged or\n"
      "miscounted.\n\n"
      "tensorlease stress [OPTIONS] -- COMMAND [ARGUMENT...]\n\n"
      "This form kills and stops the command's processes in the default domain, but\n"
      "never kills its first process. After --kills, by default 10, the command runs to\n"
      "its end. The run fails if the command fails, stalls or leaks.");
  app.callback([&] {
    check_stress_form(app, command);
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

void add_run_flags(CLI::App& app, RunOptions& options, const std::optional<UserCommand>& command) {
  app.add_option_function<std::string>(
         "--domain", [&options](const std::string& name) { options.domain = name; },
         "By default TENSORLEASE_DOMAIN, or else a new name")
      ->type_name("NAME");
  add_number(app, "--restarts", options.restarts, none, many, "Restart a failed command N times");
  app.footer(
      "tensorlease run [OPTIONS] -- COMMAND [ARGUMENT...]\n\n"
      "The command finds the domain's name in TENSORLEASE_DOMAIN. Signals are passed on\n"
      "to the command, and its exit status becomes that of `run`.");
  // A command without `--` gets a better error than CLI11's.
  app.allow_extras(!command);
  app.callback([&command] {
    if (!command || command->words.empty())
      throw CLI::ValidationError("run needs a command, after --");
  });
}

// Removes the user's command from `arguments`, so that CLI11 interprets none of it.
std::optional<UserCommand> take_user_command(std::span<char*>& arguments) {
  const std::string_view subcommand = arguments.size() > 1 ? arguments[1] : "";
  const auto mark = std::ranges::find(arguments, std::string_view("--"));
  if ((subcommand != "run" && subcommand != "stress") || mark == arguments.end())
    return std::nullopt;
  UserCommand command{.words = {mark + 1, arguments.end()}, .all_arguments = arguments};
  arguments = {arguments.begin(), mark};
  return command;
}

int run(std::span<char*> arguments) {
  const std::optional<UserCommand> user_command = take_user_command(arguments);
  CLI::App app("Inspect, keep and test tensorlease domains.", "tensorlease");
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
  add_stress_flags(stress, stress_options, user_command);
  RunOptions run_options;
  CLI::App& run =
      *app.add_subcommand("run", "Keep a domain alive around a command, and restart it");
  add_run_flags(run, run_options, user_command);

  try {
    app.parse(static_cast<int>(arguments.size()), arguments.data());
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : exit_usage;
  }
  if (ls.parsed()) return run_ls(inspect_options, json);
  if (top.parsed()) return run_top(inspect_options, json);
  if (doctor.parsed()) return run_doctor(json);
  if (run.parsed()) return run_command(run_options, user_command.value());
  if (stress.parsed() && user_command) return run_stress(stress_options, *user_command, json);
  if (stress.parsed()) return run_stress(stress_options, json);
  std::cerr << app.help();
  return exit_usage;
}

}  // namespace

}  // namespace tensorlease::cli

int main(int argc, char** argv) {
  using tensorlease::cli::exit_failed;
  try {
    const int status = tensorlease::cli::run({argv, argv + argc});
    if (std::cout.flush()) return status;
    std::cerr << "tensorlease: cannot write to standard output\n";
  } catch (const std::exception& error) {
    std::cerr << "tensorlease: " << tensorlease::detail::escape(error.what()) << '\n';
  }
  return exit_failed;
}
