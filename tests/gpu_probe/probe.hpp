// SPDX-License-Identifier: Apache-2.0
// This file declares the probe's questions and experiments, and how they report findings.
#pragma once

#include <functional>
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

/// Prints `subject` and what `find` returns or throws. If `find` hangs or crashes, that is the
/// finding, and the experiment ends there.
void observe(const std::string& subject, const std::function<std::string()>& find);

}  // namespace tensorlease::test::probe
