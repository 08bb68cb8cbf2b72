// SPDX-License-Identifier: Apache-2.0
// This file implements a C++ suite's command line, and prints its rows.
#include "support/suite.hpp"

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <exception>
#include <iostream>

#include "support/process.hpp"

namespace bench {
namespace {

void print(const Row& row) {
  auto references = nlohmann::ordered_json::array();
  for (const auto& [name, value, unit] : row.references) {
    references.push_back({{"name", name}, {"value", value}, {"unit", unit}});
  }
  const nlohmann::ordered_json object = {
      {"case", row.name},           {"unit", row.unit},
      {"ours", row.ours},           {"peer", row.peer},
      {"target", row.target},       {"better", row.better == Better::lower ? "lower" : "higher"},
      {"peer_name", row.peer_name}, {"references", references}};
  std::cout << object << '\n' << std::flush;
}

bool has_case(const Measurement& measurement, const std::string& name) {
  return std::ranges::count(measurement.cases, name) != 0;
}

}  // namespace

int run_suite(int argc, char** argv, const std::vector<Measurement>& measurements) {
  std::vector<std::string> names;
  for (const auto& measurement : measurements) {
    names.insert(names.end(), measurement.cases.begin(), measurement.cases.end());
  }
  CLI::App app("Prints one JSON row for each case. scripts/bench makes a table of them.");
  bool list = false;
  std::string only;
  app.add_flag("--list", list, "Print the names of the cases");
  app.add_option("--case", only, "Run one case")->check(CLI::IsMember(names));
  CLI11_PARSE(app, argc, argv);
  if (list) {
    for (const auto& name : names) std::cout << name << '\n';
    return 0;
  }

  defer_interrupts();
  int status = 0;
  for (const auto& measurement : measurements) {
    if (!only.empty() && !has_case(measurement, only)) continue;
    try {
      for (const auto& row : measurement.run()) {
        if (only.empty() || row.name == only) print(row);
      }
    } catch (const Interrupted& interrupted) {
      return 128 + interrupted.signal;
    } catch (const std::exception& error) {
      std::cerr << "bench: " << (only.empty() ? measurement.cases.front() : only)
                << " failed: " << error.what() << '\n';
      status = 1;
    }
  }
  return status;
}

}  // namespace bench
