# SPDX-License-Identifier: Apache-2.0
# The tests in `internal` include private headers. The others use the shared library, as a user
# does.
set(internal memory/heap_test.cpp memory/machine_test.cpp tensor/layout_planner_test.cpp
  wait_test.cpp)
tensorlease_add_test(core_internal_test INTERNAL SOURCES ${internal})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
list(REMOVE_ITEM sources ${internal})
tensorlease_add_test(core_test SOURCES ${sources})
