# SPDX-License-Identifier: Apache-2.0
# This folder has the checks of docs/internals/crash-safety.md. Sanitizers add nothing to them, and
# break the single-stepping.
if(NOT CMAKE_BUILD_TYPE STREQUAL "Release" OR CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  return()
endif()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  tensorlease_add_test(steps_test INTERNAL LABELS proof
    SOURCES actor.cpp actor_cache.cpp actor_logs.cpp actor_tasks.cpp audit.cpp audit_cache.cpp
      cache_steps_test.cpp explore.cpp history.cpp log_steps_test.cpp memory_functions.cpp
      steps_test.cpp task_steps_test.cpp tracee.cpp)
  target_compile_options(steps_test PRIVATE -O1)
  # The compiler would otherwise turn the loops of the memory functions into calls of themselves.
  set_source_files_properties(memory_functions.cpp PROPERTIES COMPILE_OPTIONS -fno-builtin)
  # Without eager binding, the first call of each library function would be stepped through the
  # dynamic linker.
  target_link_options(steps_test PRIVATE LINKER:-z,now)
  target_link_options(steps_test PRIVATE LINKER:--wrap=syscall)
endif()

foreach(model IN ITEMS bell cache holds log ring tasks)
  add_test(NAME SlowModel.${model}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_model ${CMAKE_CURRENT_SOURCE_DIR}/${model}.pml)
  set_tests_properties(SlowModel.${model} PROPERTIES LABELS "cpu;slow;proof" TIMEOUT 600)
endforeach()
