// SPDX-License-Identifier: Apache-2.0
// This program runs the host suite.
#include "host/cases.hpp"
#include "support/suite.hpp"

int main(int argc, char** argv) {
  return bench::run_suite(
      argc, argv,
      {bench::handoff_small(), bench::handoff_large(), bench::sleeping_wake(),
       bench::sleeping_idle(), bench::stream(), bench::contention(), bench::live_tensors(),
       bench::random_log_uniform(), bench::random_uniform()});
}
