// SPDX-License-Identifier: Apache-2.0
// Formatting for error messages, and helpers that throw errors and add context to them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "tensorlease/error.hpp"

namespace tensorlease::detail {

/// Joins strings and integers.
template <typename... Parts>
[[gnu::cold, gnu::noinline]] std::string cat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<typename Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

/// Makes a user's bytes safe for a terminal: control characters and invalid UTF-8 become `\xNN`.
std::string escape(std::string_view text);
/// Escapes the text, shortens it if it is long, and puts it in quotes.
std::string quote(std::string_view text);
/// Returns text such as "512 B" or "38.5 MiB".
std::string format_bytes(std::uint64_t bytes);
/// Returns text such as "250 ms" or "10 s".
std::string format_duration(std::int64_t nanoseconds);
/// Returns text such as "[2, 3]".
std::string format_dims(std::span<const std::int64_t> dims);
std::string hex(std::string_view bytes);

/// The explanation that error messages give for EBADF.
inline constexpr const char* descriptors_closed =
    "this process has closed the domain's descriptors; open the domain again to get them back from "
    "another member";

/// Writes `tensorlease: pid 123 <what>: <cause>` to standard error. It is for an error that no call
/// can throw.
void print_error(const char* what, const char* cause) noexcept;

/// Throws `InvalidArgument` if `name` is empty or has more than `max_size` bytes.
void check_name_size(std::string_view name, std::size_t max_size);

/// Throws `DomainError` with `what` and the text of `error`, an errno value.
[[noreturn]] void throw_system_error(const std::string& what, int error);

/// Rethrows the `Error` that is being handled, as the same class, with `context` before its
/// message.
[[noreturn]] void rethrow_with_context(const std::string& context);

/// Returns a `describe` function for `with_context`, which gives `cannot trim` or
/// `cannot open queue "a"`.
inline auto cannot(const char* operation) noexcept {
  return [operation] { return cat("cannot ", operation); };
}
inline auto cannot(const char* operation, std::string_view name) noexcept {
  return [operation, name] { return cat("cannot ", operation, " ", quote(name)); };
}

/// Runs `operation`. If that throws an `Error`, puts the result of `describe()` before the error's
/// message.
template <typename Describe, typename Operation>
auto with_context(Describe describe, Operation operation) {
  try {
    return operation();
  } catch (const Error&) {
    rethrow_with_context(describe());
  }
}

}  // namespace tensorlease::detail
