// SPDX-License-Identifier: Apache-2.0
// This file defines `RecordChecker`, which checks that each record of a table is found exactly
// once.
#pragma once

#include <cstdint>
#include <vector>

#include "proof/audit.hpp"

namespace tensorlease::test {

class RecordChecker {
 public:
  RecordChecker(const char* what, std::uint32_t used) : what_(what), found_(used) {}

  void found(std::uint32_t index) {
    require(index != 0 && index < found_.size(), what_, " ", index, " is outside its table");
    require(!found_[index], what_, " ", index, " is reached twice");
    found_[index] = true;
  }
  /// Calls `visit` with each index on a list.
  template <typename Records, typename Record, typename Link, typename Visit>
  void follow(std::uint32_t first, const Records& table, Link Record::*link, Visit visit) {
    for (std::uint32_t index = first; index != 0; index = table[index].*link) {
      found(index);
      visit(index);
    }
  }
  /// Checks that every record not found yet is on the list of unused records that starts at
  /// `first`. Returns that list's length.
  template <typename Records, typename Record, typename Link>
  std::uint32_t finish(std::uint32_t first, const Records& table, Link Record::*link) {
    std::uint32_t length = 0;
    follow(first, table, link, [&length](std::uint32_t) { ++length; });
    for (std::uint32_t index = 1; index < found_.size(); ++index) {
      require(found_[index], what_, " ", index, " is neither in use nor listed as unused");
    }
    return length;
  }
  template <typename Record, typename Link>
  void finish(const detail::Table<Record>& table, Link Record::*link) {
    finish(table.state->first_unused, table, link);
  }

 private:
  const char* what_;
  std::vector<bool> found_;
};

}  // namespace tensorlease::test
