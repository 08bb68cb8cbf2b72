// SPDX-License-Identifier: Apache-2.0
// Giving up the GIL around calls into the library, and running signal handlers while they wait.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <optional>

#include "tensorlease/core/wait.hpp"

namespace tensorlease::python {

namespace nb = nanobind;

/// A guard for every call into the library that can wait. No Python object may be used in its
/// scope.
///
/// The guard gives up the GIL at once if `from_the_start` is true, and otherwise at the call's
/// first wait. It runs signal handlers during a wait. If a handler raises, the exception ends the
/// call with nothing sent or taken.
class WithoutGil final : detail::WaitObserver {
 public:
  explicit WithoutGil(bool from_the_start = true) noexcept;
  ~WithoutGil() { acquire(); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  void before_wait() noexcept override;
  void after_sleep(bool ended_by_signal) override;
  void acquire() noexcept;

  PyThreadState* state_ = nullptr;
  detail::Deadline next_signal_check_{Timeout::max()};
};

/// A guard for a call into the library from another library's allocator. That library may or may
/// not hold the GIL, so no outer guard may see a wait.
struct IgnoringWaits final : detail::WaitObserver {
  void before_wait() noexcept override {}
  void after_sleep(bool /*ended_by_signal*/) override {}
};

/// Runs a slow call into the library under a `WithoutGil`.
template <typename Call>
auto without_gil(const Call& call, bool from_the_start = true) {
  const WithoutGil unlocked(from_the_start);
  return call();
}

/// Runs a call into the library that is quick unless it waits, and keeps the GIL until it does.
template <typename Call>
auto may_wait(const Call& call) {
  return without_gil(call, false);
}

/// Returns whether to give up the GIL while allocating or copying this many bytes. Getting the GIL
/// back from a busy thread takes 5 ms, so short work keeps it.
constexpr bool should_release_gil(std::size_t bytes) noexcept {
  return bytes >= std::size_t{1} << 20;
}

/// Converts a timeout in seconds, where None means no limit.
inline Timeout to_timeout(std::optional<double> seconds) {
  constexpr double centuries = 4e9;
  if (!seconds || *seconds > centuries) return Timeout::max();
  if (std::isnan(*seconds)) throw nb::value_error("the timeout is not a number");
  return std::chrono::duration_cast<Timeout>(std::chrono::duration<double>(std::max(*seconds, 0.)));
}

}  // namespace tensorlease::python
