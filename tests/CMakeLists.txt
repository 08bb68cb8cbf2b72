# SPDX-License-Identifier: Apache-2.0
include(GoogleTest)

# The tests spend their time in the library. Optimising the assertions would only slow the build.
add_compile_options(-O0)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)

# tensorlease_add_test(NAME SOURCES file... [INTERNAL] [LABELS label...] [LIBRARIES library...])
#
# Builds the program NAME with the process harness and makes each of its tests a CTest test. The
# program links the shared library or, with INTERNAL, the static library that has the private
# headers.
#
# Every test is labelled `cpu`. A test that takes over about 2 s belongs in a suite whose name
# starts with `Slow`, which adds the label `slow` and a longer time-out.
function(tensorlease_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "INTERNAL" "" "SOURCES;LABELS;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE tensorlease_test_support ${arg_LIBRARIES})
  if(arg_INTERNAL)
    target_link_libraries(${name} PRIVATE tensorlease_internal)
    target_include_directories(${name} PRIVATE
      ${PROJECT_SOURCE_DIR}/core/src ${PROJECT_SOURCE_DIR}/ipc/src)
  else()
    target_link_libraries(${name} PRIVATE tensorlease::tensorlease)
  endif()

  set(timeout 120)
  if(slow IN_LIST arg_LABELS)
    set(timeout 600)
  endif()
  tensorlease_discover_tests(${name} "-Slow*" ${timeout} cpu ${arg_LABELS})
  tensorlease_discover_tests(${name} "Slow*" 600 cpu slow ${arg_LABELS})
endfunction()

# Registers the tests of `program` that match `filter`, with the labels that follow `timeout`.
function(tensorlease_discover_tests program filter timeout)
  string(MAKE_C_IDENTIFIER "${program}${filter}" tests)
  gtest_discover_tests(${program} TEST_FILTER ${filter} TEST_LIST ${tests} NO_PRETTY_VALUES
    DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT ${timeout})
  # gtest_discover_tests flattens lists, so it cannot pass on more than one label itself.
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${tests}_labels.cmake)
  file(WRITE ${script}
    "if(${tests})\n  set_tests_properties(\${${tests}} PROPERTIES LABELS \"${ARGN}\")\nendif()\n")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
endfunction()

add_subdirectory(support)
foreach(folder IN ITEMS core ipc cuda proof cli examples install)
  add_subdirectory(${folder})
endforeach()
if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(compatibility EXCLUDE_FROM_ALL)
endif()
if(TENSORLEASE_HAS_CUDA)
  add_subdirectory(cuda_sim)
  add_subdirectory(gpu_probe)
endif()
