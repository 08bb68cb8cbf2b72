// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/options.hpp>

#include "checks.hpp"

void use_options_header() {
  using namespace tensorlease;
  static_assert(std::is_same_v<tensorlease::Timeout, std::chrono::nanoseconds>);
  { constexpr const tensorlease::Timeout expected = std::chrono::seconds(10);
    static_assert(std::is_same_v<decltype(tensorlease::default_timeout), decltype(expected)>);
    static_assert(tensorlease::default_timeout == expected); }
  static_assert(static_cast<int>(tensorlease::Backing::shm) == 0);
  static_assert(static_cast<int>(tensorlease::Backing::memfd) == 1);
  static_assert(static_cast<int>(tensorlease::TopicPolicy::wait) == 0);
  static_assert(static_cast<int>(tensorlease::TopicPolicy::latest) == 1);
  {
    static_assert(sizeof(tensorlease::DomainOptions) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::DomainOptions::backing), std::optional<Backing>>);
    static_assert(std::is_same_v<decltype(tensorlease::DomainOptions::capacity), std::optional<std::size_t>>);
    static_assert(std::is_same_v<decltype(tensorlease::DomainOptions::timeout), tensorlease::Timeout>);
    (void)tensorlease::DomainOptions{value<std::optional<Backing>>(), value<std::optional<std::size_t>>(), value<tensorlease::Timeout>()};
    (void)tensorlease::DomainOptions{.backing = value<std::optional<Backing>>(), .capacity = value<std::optional<std::size_t>>(), .timeout = value<tensorlease::Timeout>()};
  }
}
