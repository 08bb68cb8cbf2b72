// SPDX-License-Identifier: Apache-2.0
// Writes each subcommand's result as an ASCII JSON document. Bytes that are not UTF-8 become
// U+FFFD.
#pragma once

#include <string>
#include <vector>

#include "inspect/doctor.hpp"
#include "inspect/domain_report.hpp"
#include "stress/supervisor.hpp"

namespace tensorlease::cli {

std::string to_json(const std::vector<DomainReport>& reports);
std::string to_json(const std::vector<CheckResult>& results, bool passed);
std::string to_json(const StressReport& report);

}  // namespace tensorlease::cli
