# SPDX-License-Identifier: Apache-2.0
# This program links core's objects and no other layer, so it fails to link if core needs one.
add_executable(core_standalone_test standalone_test.cpp)
target_link_libraries(core_standalone_test PRIVATE tensorlease_core tensorlease_test_support)
tensorlease_discover_tests(core_standalone_test "*" 120 cpu)

# The tests in `internal` include private headers. The others use the shared library, as a user
# does.
set(internal device_backend_test.cpp memory/heap_test.cpp memory/machine_test.cpp
  memory/retention_test.cpp tensor/layout_planner_test.cpp wait_test.cpp)
tensorlease_add_test(core_internal_test INTERNAL SOURCES ${internal})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
list(REMOVE_ITEM sources ${internal} standalone_test.cpp)
tensorlease_add_test(core_test SOURCES ${sources})
