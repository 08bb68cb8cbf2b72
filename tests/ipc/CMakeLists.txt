# SPDX-License-Identifier: Apache-2.0
# The tests in `internal` include private headers. The others use the shared library, as a user
# does.
set(internal control/control_test.cpp control/peer_user_test.cpp domain_state_test.cpp
  queue/ring_test.cpp stats/stats_test.cpp topic/log_test.cpp)
tensorlease_add_test(ipc_internal_test INTERNAL SOURCES ${internal})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
list(REMOVE_ITEM sources ${internal})
tensorlease_add_test(ipc_test SOURCES ${sources})
