// SPDX-License-Identifier: Apache-2.0
// The one way in which this module waits.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <optional>

#include "tensorlease/core/waiting.hpp"

namespace tensorlease::python {

namespace nb = nanobind;

/// Goes around every call into the library that can wait, and around no use of Python.
///
/// Other threads run from the start, or else from the call's first wait. Signal handlers run during
/// a wait, and the exception of one that raises ends the call with nothing sent or taken.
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

/// Runs a call into the library that takes long.
template <typename Call>
auto without_gil(const Call& call) {
  const WithoutGil unlocked;
  return call();
}

/// Runs a call into the library that is quick unless it has to wait.
template <typename Call>
auto may_wait(const Call& call) {
  const WithoutGil unlocked(false);
  return call();
}

/// Whether to give up the GIL while allocating or copying this many bytes. Getting it back from a
/// busy thread takes 5 ms, so short work keeps it.
constexpr bool takes_long(std::size_t bytes) noexcept { return bytes >= std::size_t{1} << 20; }

/// Seconds as Python gives them, where None is for ever.
inline Timeout to_timeout(std::optional<double> seconds) {
  constexpr double centuries = 4e9;
  if (!seconds || *seconds > centuries) return Timeout::max();
  if (std::isnan(*seconds)) throw nb::value_error("the timeout is not a number");
  return std::chrono::duration_cast<Timeout>(std::chrono::duration<double>(std::max(*seconds, 0.)));
}

}  // namespace tensorlease::python
