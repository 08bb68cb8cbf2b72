# SPDX-License-Identifier: Apache-2.0
set(targets frame metadata segments ticket)
include_directories(${PROJECT_SOURCE_DIR}/ipc/src)

if(TENSORLEASE_BUILD_PYTHON)
  if(TENSORLEASE_BUILD_FUZZERS)
    set(component Development.Embed)
  else()
    set(component Development.Module)
  endif()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter ${component})
  set_source_files_properties(codec_fuzzer.cpp PROPERTIES COMPILE_DEFINITIONS
    "FUZZ_PYTHON=\"${Python_EXECUTABLE}\";FUZZ_PYTHONPATH=\"${PROJECT_BINARY_DIR}/python:${CMAKE_CURRENT_SOURCE_DIR}\"")
  list(APPEND targets codec)
endif()

if(NOT TENSORLEASE_BUILD_FUZZERS)
  # This target is never built. It only puts the sources in the compile database, for clang-tidy.
  list(TRANSFORM targets APPEND _fuzzer.cpp)
  add_library(fuzz_sources OBJECT EXCLUDE_FROM_ALL entry.cpp ${targets})
  target_link_libraries(fuzz_sources PRIVATE tensorlease_internal)
  target_include_directories(fuzz_sources SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
  set_target_properties(fuzz_sources PROPERTIES UNITY_BUILD OFF)
  return()
endif()

foreach(target IN LISTS targets)
  add_executable(${target}_fuzzer entry.cpp ${target}_fuzzer.cpp)
  set(runs 100000)
  if(target STREQUAL codec)
    set(runs 30000)
    # The native module loads the library, and takes the sanitizers' functions from this program.
    target_link_libraries(codec_fuzzer PRIVATE Python::Python)
    target_include_directories(codec_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/core/include)
    set_target_properties(codec_fuzzer PROPERTIES ENABLE_EXPORTS ON UNITY_BUILD OFF)
    add_dependencies(codec_fuzzer _native)
  else()
    target_link_libraries(${target}_fuzzer PRIVATE tensorlease_internal)
  endif()
  target_link_options(${target}_fuzzer PRIVATE -fsanitize=fuzzer)
  # Each run starts with an empty corpus, so that the seed decides the whole run.
  set(corpus ${CMAKE_CURRENT_BINARY_DIR}/${target}_corpus)
  add_test(NAME Fuzz.${target}
    COMMAND sh -c [[rm -rf "$1" && exec "$0" "$1" -seed=1 -runs="$2" -max_len=512 -timeout=20]]
      $<TARGET_FILE:${target}_fuzzer> ${corpus} ${runs})
  set_tests_properties(Fuzz.${target} PROPERTIES LABELS cpu)
endforeach()
