// SPDX-License-Identifier: Apache-2.0
// This file has the `main` of the test programs, which also runs the bodies of `Child::exec`.
#include <gmock/gmock.h>
#include <pthread.h>

#include <cstdlib>

#include "support/checks.hpp"
#include "support/child.hpp"

// The library's loop thread makes every fork a multi-threaded one, and ThreadSanitizer by default
// ends such a child when it starts a thread. It also sleeps for a second at each exit.
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_options() {
  return "die_after_fork=0:atexit_sleep_ms=0";
}

namespace {

namespace test = tensorlease::test;

// GCC 12's AddressSanitizer does not lock its allocator across a fork, so the child hangs if
// another thread, such as a loop thread that is just starting, was allocating.
void let_other_threads_settle() {
  static_cast<void>(test::eventually(std::chrono::milliseconds(250),
                                     [] { return test::awake_thread_count() <= 1; }));
}

}  // namespace

int main(int argc, char** argv) {
  if (test::address_sanitized) ::pthread_atfork(let_other_threads_settle, nullptr, nullptr);
  if (test::Child::run_if_requested(argc, argv)) return 0;

  // The caller's settings must not steer a test, or lead it into a domain that is in use.
  for (const char* name :
       {"TENSORLEASE_BACKING", "TENSORLEASE_CAPACITY", "TENSORLEASE_DOMAIN", "TENSORLEASE_GUARD"}) {
    ::unsetenv(name);
  }
  ::testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
