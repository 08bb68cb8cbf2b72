// SPDX-License-Identifier: Apache-2.0
// This file declares the probe's questions and experiments, and how they report findings.
#pragma once

#include <chrono>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace tensorlease::test::probe {

/// An experiment runs in a process of its own, in which CUDA is not initialised yet.
using Experiment = std::function<void()>;

struct Question {
  const char* text;
  std::vector<Experiment> experiments;
};

std::vector<Question> questions();

/// An experiment throws this if the driver or the system lacks what it needs, which is no failure.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Clock = std::chrono::steady_clock;
std::string microseconds(Clock::duration time);

/// Prints `subject` and what `find` returns or throws. If `find` hangs or crashes, that is the
/// finding, and the experiment ends there.
void observe(const std::string& subject, const std::function<std::string()>& find);
/// Observes the median time of `call`. `undo` follows each call, and is not timed.
void observe_cost(const std::string& subject, const std::function<void()>& call,
                  const std::function<void()>& undo);

}  // namespace tensorlease::test::probe
