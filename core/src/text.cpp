// SPDX-License-Identifier: Apache-2.0
// Formatting for error messages, and the throwing of errors.
#include "tensorlease/core/text.hpp"

#include <boost/algorithm/hex.hpp>
#include <boost/locale/utf.hpp>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>

namespace tensorlease::detail {

namespace {

template <typename... Classes>
[[noreturn]] void throw_as_same_class(const Error& error, const std::string& message) {
  ((dynamic_cast<const Classes*>(&error) != nullptr ? throw Classes(message) : void()), ...);
  throw Error(message);
}

}  // namespace

std::string escape(std::string_view text) {
  namespace utf = boost::locale::utf;
  std::string out;
  while (!text.empty()) {
    const char* end = text.data();
    const utf::code_point point = utf::utf_traits<char>::decode(end, text.data() + text.size());
    const bool control = point < 0x20 || (point >= 0x7f && point < 0xa0);
    if (control || !utf::is_valid_codepoint(point)) {
      out += "\\x" + hex(text.substr(0, 1));
      text.remove_prefix(1);
    } else {
      out.append(text.data(), end);
      text.remove_prefix(end - text.data());
    }
  }
  return out;
}

std::string quote(std::string_view text) {
  constexpr std::size_t longest = 256;
  return cat("\"", escape(text.substr(0, longest)), text.size() > longest ? "...\"" : "\"");
}

std::string format_bytes(std::uint64_t bytes) {
  if (bytes < 1024) return cat(bytes, " B");
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  std::size_t unit = 0;
  double value = static_cast<double>(bytes) / 1024;
  for (; value >= 1024; value /= 1024) ++unit;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.1f %s", value, units.at(unit));
  return text.data();
}

std::string format_duration(std::int64_t nanoseconds) {
  const std::int64_t ms = nanoseconds / 1'000'000;
  return ms != 0 && ms % 1000 == 0 ? cat(ms / 1000, " s") : cat(ms, " ms");
}

std::string format_dims(std::span<const std::int64_t> dims) {
  std::string text = "[";
  for (const std::int64_t dim : dims) text += cat(text.size() > 1 ? ", " : "", dim);
  return text + "]";
}

std::string hex(std::string_view bytes) { return boost::algorithm::hex_lower(std::string(bytes)); }

void check_name_size(std::string_view name, std::size_t max_size) {
  if (!name.empty() && name.size() <= max_size) return;
  throw InvalidArgument(cat("the name has ", name.size(), " bytes, but must have 1 to ", max_size));
}

void throw_system_error(const std::string& what, int error) {
  if (error == EBADF) throw DomainError(cat(what, ": ", descriptors_closed));
  throw DomainError(cat(what, ": ", std::generic_category().message(error),
                        error == EMFILE ? " (raise the limit with ulimit -n)" : ""));
}

void print_error(const char* what, const char* cause) noexcept {
  dprintf(STDERR_FILENO, "tensorlease: pid %d %s: %s\n", getpid(), what, cause);
}

void rethrow_with_context(const std::string& context) {
  try {
    throw;
  } catch (const Error& error) {
    throw_as_same_class<InvalidArgument, OutOfMemory, LimitError, TimeoutError, ClosedError,
                        TicketError, DomainError, LeakError, NotExportable, ProducerGone,
                        DeviceError>(error, cat(context, ": ", error.what()));
  }
}

}  // namespace tensorlease::detail
