// SPDX-License-Identifier: Apache-2.0
//
// What the sources in pinned/*/headers use. They are compiled and linked, but never run.
#pragma once

#include <cstdlib>
#include <type_traits>

/// Stands for any value of type `T`. Unlike `std::declval`, it may appear in code that is linked.
template <typename T>
T&& value() noexcept {
  std::abort();
}

/// Checks the type of a call, and makes the linker look for the function that is called.
#define CALL(call, ...)                                       \
  static_assert(std::is_same_v<decltype(call), __VA_ARGS__>); \
  (void)call
