// SPDX-License-Identifier: Apache-2.0
// Predicates about time and about errors, for use in EXPECT_TRUE.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "support/peer.hpp"

namespace tensorlease::test {

/// Polls until `predicate` holds. Returns false if it still does not hold after `deadline`.
[[nodiscard]] bool eventually(std::chrono::nanoseconds deadline,
                              const std::function<bool()>& predicate);
[[nodiscard]] inline bool eventually(const std::function<bool()>& predicate) {
  return eventually(wait_limit, predicate);
}

/// Checks that `call` takes at least `timeout`, and not so long that it must have ignored it.
::testing::AssertionResult lasts(std::chrono::milliseconds timeout,
                                 const std::function<void()>& call);

/// Checks that `text` contains all the `words`.
::testing::AssertionResult mentions(const std::string& text, const std::vector<std::string>& words);

/// Checks that `call` throws an `Expected` whose message contains all the `words`.
template <typename Expected>
::testing::AssertionResult throws(const std::function<void()>& call,
                                  const std::vector<std::string>& words = {}) {
  try {
    call();
  } catch (const Expected& error) {
    return mentions(error.what(), words);
  } catch (const std::exception& error) {
    return ::testing::AssertionFailure() << "it threw another type: " << error.what();
  }
  return ::testing::AssertionFailure() << "it threw nothing";
}

}  // namespace tensorlease::test

/// Expects `expression` to throw a `Type` whose message contains each further argument.
#define EXPECT_ERROR(expression, Type, ...)                                             \
  EXPECT_TRUE(::tensorlease::test::throws<Type>([&] { static_cast<void>(expression); }, \
                                                std::initializer_list<std::string>{__VA_ARGS__}))
