// SPDX-License-Identifier: Apache-2.0
// Flags that take a count, a time or a size, and check its range.
#pragma once

#include <CLI/App.hpp>

#include <charconv>
#include <sstream>

#include "tensorlease/core/machine.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::cli {

/// Adds a flag that takes a number within a range. CLI11's own conversions would take "-1" for a
/// huge count and "nan" for a time.
template <typename Number, typename Target>
void add_number(CLI::App& app, const std::string& flag, Target& target, Number least, Number most,
                const std::string& help) {
  constexpr bool whole = std::is_integral_v<Number>;
  const auto read = [=, &target](const std::string& text) {
    Number number{};
    const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc{} || *rest != '\0' || !(number >= least && number <= most)) {
      std::ostringstream why;
      why << detail::quote(text) << " is not a " << (whole ? "whole number" : "number of seconds")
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
      throw CLI::ValidationError(flag,
                                 detail::quote(text) + " is not a size from 1 to 1T, such as 64K");
    }
    target = size;
  };
  auto* option = app.add_option_function<std::string>(flag, read, help)->type_name("SIZE");
  if constexpr (std::is_integral_v<Target>) option->default_str(detail::cat(target));
}

}  // namespace tensorlease::cli
