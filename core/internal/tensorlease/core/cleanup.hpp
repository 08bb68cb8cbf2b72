// SPDX-License-Identifier: Apache-2.0
// Helpers for work that must happen at the end of a block, and for work that must not throw.
#pragma once

#include <boost/core/noncopyable.hpp>

#include <exception>
#include <utility>

namespace tensorlease::detail {

/// Runs an action when it is destroyed. The action must not throw.
template <typename Action>
class [[nodiscard]] Finally : boost::noncopyable {
 public:
  explicit Finally(Action action) noexcept : action_(std::move(action)) {}
  ~Finally() { action_(); }

 private:
  Action action_;
};

/// Runs `action`, and returns false if it threw. Each caller says why the error does no harm.
template <typename Action>
bool ignore_errors(Action action) noexcept {
  try {
    action();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace tensorlease::detail
