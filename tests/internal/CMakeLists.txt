# SPDX-License-Identifier: Apache-2.0
tensorlease_add_test(internal_test INTERNAL SOURCES control_test.cpp heap_test.cpp log_test.cpp
  machine_test.cpp peer_user_test.cpp ring_test.cpp wait_test.cpp)
