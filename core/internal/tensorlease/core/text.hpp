// SPDX-License-Identifier: Apache-2.0
// The pieces that error messages are made of.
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

/// Users' bytes made safe for a terminal: controls and invalid UTF-8 become `\xNN`.
std::string escape(std::string_view text);
/// The same in quotes, shortened if long.
std::string quote(std::string_view text);
/// "512 B", "38.5 MiB".
std::string format_bytes(std::uint64_t bytes);
/// "250 ms", "10 s".
std::string format_duration(std::int64_t nanoseconds);
/// "[2, 3]".
std::string format_dims(std::span<const std::int64_t> dims);
std::string hex(std::string_view bytes);

/// What EBADF means here.
inline constexpr const char* descriptors_closed =
    "this process has closed the domain's descriptors; open the domain again to get them back from "
    "another member";

/// Writes `tensorlease: pid 123 <what>: <cause>` to standard error, where no call can throw it.
void print_error(const char* what, const char* cause) noexcept;

/// Throws `DomainError` with `what` and the text of `error`, an errno value.
[[noreturn]] void throw_system_error(const std::string& what, int error);

/// Throws the `Error` being handled again, as the same class, with `context` before its message.
[[noreturn]] void rethrow_with_context(const std::string& context);

/// For `with_context`: `cannot trim`, or `cannot open queue "a"`.
inline auto cannot(const char* operation) noexcept {
  return [operation] { return cat("cannot ", operation); };
}
inline auto cannot(const char* operation, std::string_view name) noexcept {
  return [operation, name] { return cat("cannot ", operation, " ", quote(name)); };
}

/// Runs `operation`, and puts what `describe()` returns before the message of any `Error` from it.
template <typename Describe, typename Operation>
auto with_context(Describe describe, Operation operation) {
  try {
    return operation();
  } catch (const Error&) {
    rethrow_with_context(describe());
  }
}

}  // namespace tensorlease::detail
