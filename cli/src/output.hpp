// SPDX-License-Identifier: Apache-2.0
// Formats text for terminals and pipes.
#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "tensorlease/options.hpp"

namespace tensorlease::cli {

using Row = std::vector<std::string>;

/// Returns the rows as indented, escaped and aligned lines. `alignment` has an 'l' or an 'r' for
/// each column.
std::string format_table(const std::vector<Row>& rows, std::string_view alignment);

/// Returns whether `fd` is a terminal that understands escape sequences.
bool is_terminal(int fd);

enum class Colour : char { red = '1', green = '2', yellow = '3' };
/// Colours `text` if standard output is a terminal and NO_COLOR is not set.
std::string paint(std::string_view text, Colour colour);

inline double in_seconds(Timeout time) { return std::chrono::duration<double>(time).count(); }
inline Timeout from_seconds(double seconds) {
  return std::chrono::round<Timeout>(std::chrono::duration<double>(seconds));
}

}  // namespace tensorlease::cli
