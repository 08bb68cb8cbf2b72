// SPDX-License-Identifier: Apache-2.0
// This file declares the rows that a C++ suite prints, and the function that runs a suite.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace bench {

enum class Better : std::uint8_t { lower, higher };

/// A reference is a figure that is shown under a row and has no target.
struct Reference {
  std::string name;
  double value = 0;
  std::string unit;
};

/// A row is the result of one comparison. `target` bounds `ours / peer`.
struct Row {
  std::string name;
  std::string unit;
  double ours = 0;
  double peer = 0;
  std::string peer_name;
  double target = 0;
  Better better = Better::lower;
  std::vector<Reference> references = {};
};

using Rows = std::vector<Row>;

/// A measurement is one run, which returns a row for each of its `cases`.
struct Measurement {
  std::vector<std::string> cases;
  std::function<Rows()> run;
};

/// Does all the work of a suite's `main`: takes `--list` and `--case NAME`, and prints one JSON row
/// a line. A measurement that throws is reported, the rest still run, and the exit status is 1.
int run_suite(int argc, char** argv, const std::vector<Measurement>& measurements);

}  // namespace bench
