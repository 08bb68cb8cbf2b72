// SPDX-License-Identifier: Apache-2.0
// Lays out tables and colours text.
#include "output.hpp"

#include <unistd.h>

#include <algorithm>

#include "tensorlease/core/machine.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::cli {

namespace {

std::size_t characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

std::string format_table(const std::vector<Row>& rows, std::string_view alignment) {
  std::vector<std::size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths.at(i) = std::max(widths.at(i), characters(detail::escape(row[i])));
    }
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string cell = detail::escape(row[i]);
      const std::string padding(widths[i] - characters(cell), ' ');
      text += detail::cat("  ", alignment[i] == 'r' ? padding + cell : cell + padding);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

bool is_terminal(int fd) { return isatty(fd) == 1 && detail::environment("TERM") != "dumb"; }

std::string paint(std::string_view text, Colour colour) {
  if (!is_terminal(STDOUT_FILENO) || detail::environment("NO_COLOR")) return std::string(text);
  return detail::cat("\x1b[3", std::string(1, static_cast<char>(colour)), "m", text, "\x1b[0m");
}

}  // namespace tensorlease::cli
