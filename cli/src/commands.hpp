// SPDX-License-Identifier: Apache-2.0
// The subcommands and their options. Each subcommand prints its result and returns the exit status.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace tensorlease::cli {

inline constexpr int exit_failed = 1;
inline constexpr int exit_usage = 2;

struct InspectOptions {
  std::vector<std::string> domains;  ///< An empty list means all of the user's domains.
  double timeout = 0.5;
  double interval = 1;
  bool once = false;
};

/// The user's command, which follows `--`.
struct UserCommand {
  std::vector<std::string> words;
  std::span<char*> all_arguments;  ///< This is the `argv` of `main`, which `ps` shows.
};

struct RunOptions {
  std::optional<std::string> domain;
  std::uint64_t restarts = 0;
};

struct StressOptions {
  std::optional<double> seconds;
  std::optional<std::uint64_t> kills;
  std::optional<std::uint64_t> messages;
  std::optional<std::uint64_t> seed;
  std::uint32_t producers = 3;
  std::uint32_t forwarders = 2;
  std::uint32_t consumers = 3;
  std::uint32_t threads = 2;
  std::uint64_t min_size = 1;
  std::uint64_t max_size = 65536;
  std::optional<std::uint64_t> capacity;
  double patience = 10;
  double max_recovery = 1;
  double interval = 1;  ///< This is the mean time between two kills in a user's command.
  bool cuda = false;
  bool cache_only = false;

  static constexpr std::uint32_t max_workers = 2000;
  static constexpr std::uint32_t max_threads = 8;
  [[nodiscard]] std::uint32_t workers() const { return producers + forwarders + consumers; }
  [[nodiscard]] bool with_kills() const { return kills.value_or(1) != 0; }
};

int run_ls(const InspectOptions& options, bool json);
int run_top(const InspectOptions& options, bool json);
int run_doctor(bool json);
int run_command(const RunOptions& options, const UserCommand& command);
int run_stress(StressOptions options, bool json);
int run_stress(StressOptions options, const UserCommand& command, bool json);

}  // namespace tensorlease::cli
