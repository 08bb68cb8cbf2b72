// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/ticket.hpp>

#include "checks.hpp"

void use_ticket_header() {
  using namespace tensorlease;
  {
    static_assert(sizeof(tensorlease::Scope) > 0);
    CALL((value<const tensorlease::Scope&>().name()), const std::string &);
    static_assert(noexcept(value<const tensorlease::Scope&>().name()));
  }
  CALL((tensorlease::redeem(value<std::string_view>())), tensorlease::Tensor);
  CALL((tensorlease::redeem(value<std::string_view>(), value<tensorlease::Timeout>())), tensorlease::Tensor);
}
