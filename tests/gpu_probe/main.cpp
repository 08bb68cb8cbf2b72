// SPDX-License-Identifier: Apache-2.0
// Asks a driver what its documentation leaves open. Any answer is a finding; the program fails only
// if it could not set an experiment up.
#include <algorithm>
#include <array>
#include <cstdio>
#include <optional>
#include <system_error>

#include "gpu_probe/probe.hpp"
#include "support/child.hpp"

namespace tensorlease::test::probe {
namespace {

constexpr std::chrono::seconds deadline{30};

// An experiment posts pairs of a subject and its finding, and ends with one of these words.
constexpr std::string_view finished = "\nfinished";
constexpr std::string_view failed = "\nfailed";
Parent* reporter = nullptr;

// A sandbox such as gVisor refuses some system calls, and the questions that need them stay open.
bool is_unavailable(const std::exception& error) {
  const auto* refusal = dynamic_cast<const std::system_error*>(&error);
  if (refusal == nullptr) return dynamic_cast<const Unavailable*>(&error) != nullptr;
  return refusal->code() == std::errc::operation_not_supported ||
         refusal->code() == std::errc::function_not_supported;
}

std::optional<std::string> next_from(Child& child) {
  try {
    return child.await(deadline);
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

bool run(const Experiment& experiment) {
  auto child = Child::fork([&](Parent& parent) {
    reporter = &parent;
    try {
      experiment();
      parent.post(finished);
    } catch (const std::exception& error) {
      if (!is_unavailable(error)) return parent.post(std::string(failed) + error.what());
      parent.post("not probed");
      parent.post(error.what());
      parent.post(finished);
    }
  });
  while (true) {
    const auto subject = next_from(child);
    if (subject == finished) return true;
    if (!subject || subject->starts_with(failed)) {
      std::printf("  COULD NOT PROBE: %s\n",
                  subject ? subject->c_str() + failed.size() : "the experiment hung or crashed");
      return false;
    }
    const auto finding = next_from(child);
    std::printf("  %s: %s\n", subject->c_str(), finding.value_or("HANGS OR CRASHES").c_str());
    if (!finding) return true;
  }
}

}  // namespace

void observe(const std::string& subject, const std::function<std::string()>& find) {
  reporter->post(subject);
  try {
    reporter->post(find());
  } catch (const std::exception& error) {
    reporter->post((is_unavailable(error) ? "not probed: " : "") + std::string(error.what()));
  }
}

std::string microseconds(Clock::duration time) {
  const auto tenths = time / std::chrono::nanoseconds(100);
  return std::to_string(tenths / 10) + "." + std::to_string(tenths % 10) + " us";
}

void observe_cost(const std::string& subject, const std::function<void()>& call,
                  const std::function<void()>& undo) {
  observe(subject, [&] {
    std::array<Clock::duration, 15> times{};
    for (auto& time : times) {
      const auto start = Clock::now();
      call();
      time = Clock::now() - start;
      undo();
    }
    std::sort(times.begin(), times.end());
    return microseconds(times[times.size() / 2]) + ", the median of " +
           std::to_string(times.size());
  });
}

}  // namespace tensorlease::test::probe

int main(int argc, char** argv) {
  using namespace tensorlease::test;
  if (Child::run_if_requested(argc, argv)) return 0;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);

  const auto questions = probe::questions();
  std::vector<std::string> numbers;
  for (std::size_t i = 1; i <= questions.size(); ++i) numbers.push_back(std::to_string(i));
  const std::vector<std::string> chosen =
      argc > 1 ? std::vector<std::string>(argv + 1, argv + argc) : numbers;
  for (const std::string& number : chosen) {
    if (std::find(numbers.begin(), numbers.end(), number) != numbers.end()) continue;
    std::fprintf(stderr, "Usage: gpu-probe [QUESTION...], each from 1 to %zu\n", questions.size());
    return 2;
  }

  bool complete = true;
  for (const std::string& number : chosen) {
    const probe::Question& question = questions.at(std::stoul(number) - 1);
    std::printf("%s. %s\n", number.c_str(), question.text);
    for (const auto& experiment : question.experiments)
      complete = probe::run(experiment) && complete;
  }
  return complete ? 0 : 1;
}
