// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/dlpack.hpp>

#include "checks.hpp"

void use_dlpack_header() {
  using namespace tensorlease;
  using tensorlease::to_dlpack;
  using tensorlease::from_dlpack;
}
