# SPDX-License-Identifier: Apache-2.0
# The harness links neither the shared nor the static library, so that it serves tests of both.
add_library(tensorlease_test_support STATIC
  checks.cpp child.cpp launch.cpp main.cpp peer.cpp sandbox.cpp system.cpp)
target_include_directories(tensorlease_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(tensorlease_test_support PUBLIC GTest::gmock GTest::gtest Threads::Threads)
# `main` is in a separate object file, so that a program can supply its own.
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(gvisor_answers MODULE gvisor_answers.cpp)
target_compile_options(gvisor_answers PRIVATE -fno-sanitize=all)
target_compile_definitions(tensorlease_test_support PRIVATE
  "GVISOR_ANSWERS=\"$<TARGET_FILE:gvisor_answers>\"")
add_dependencies(tensorlease_test_support gvisor_answers)

add_executable(support_test child_test.cpp)
target_link_libraries(support_test PRIVATE tensorlease_test_support)
tensorlease_discover_tests(support_test "*" 120 cpu)

# GPU tests need the toolkit's headers, and neither its libraries nor a GPU.
if(TENSORLEASE_HAS_CUDA)
  target_include_directories(tensorlease_cuda_headers INTERFACE ${PROJECT_SOURCE_DIR}/tests)
  add_subdirectory(cuda_sim)
  add_subdirectory(gpu)
  # A sanitizer's runtime must be a program's first library, so nothing can be preloaded there.
  if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
    add_subdirectory(cudart_sim)
    add_dependencies(gpu_tests cudart_sim)
  endif()
endif()
