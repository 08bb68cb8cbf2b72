# SPDX-License-Identifier: Apache-2.0
# `<build>/gpu/with-gpu PROGRAM` runs a program on the real driver or, without a GPU, the simulated
# one.
set(TENSORLEASE_WITH_GPU ${PROJECT_BINARY_DIR}/gpu/with-gpu CACHE INTERNAL "")
configure_file(with-gpu ${TENSORLEASE_WITH_GPU} COPYONLY)
set(gpu_launcher ${TENSORLEASE_WITH_GPU} ${CMAKE_CROSSCOMPILING_EMULATOR} CACHE INTERNAL "")

add_executable(count-gpus count_gpus.cpp)
target_link_libraries(count-gpus PRIVATE tensorlease_cuda_headers ${CMAKE_DL_LIBS})
set_target_properties(count-gpus PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/gpu)

# This library implements gpu.hpp, without GoogleTest. Its users need a libcuda.so.1 but must record
# no path to the simulated driver, so that driver is linked by name and not as a target.
add_library(tensorlease_gpu_support STATIC gpu.cpp)
target_link_libraries(tensorlease_gpu_support PUBLIC tensorlease_cuda_headers ${CMAKE_DL_LIBS}
  "-L$<TARGET_FILE_DIR:cuda_sim>" -l:libcuda.so.1)
add_dependencies(tensorlease_gpu_support cuda_sim count-gpus)

add_library(tensorlease_gpu_sharing STATIC sharing.cpp)
target_link_libraries(tensorlease_gpu_sharing PUBLIC
  tensorlease_gpu_support tensorlease_test_support)

# This target builds every program that the `gpu` and `multi_gpu` tests run, for scripts/gpu-bundle.
add_custom_target(gpu_tests)

# tensorlease_add_gpu_test(NAME SOURCES file... [INTERNAL | STANDALONE] [LIBRARIES library...])
#
# Works like tensorlease_add_test, but each test runs through with-gpu and is labelled `gpu` or, if
# its suite has `MultiGpu` in its name, `multi_gpu`. With STANDALONE, the program links neither the
# shared nor the static library.
function(tensorlease_add_gpu_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "INTERNAL;STANDALONE" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  if(arg_INTERNAL)
    list(APPEND arg_LIBRARIES tensorlease_internal)
  elseif(NOT arg_STANDALONE)
    list(APPEND arg_LIBRARIES tensorlease::tensorlease)
  endif()
  target_link_libraries(${name} PRIVATE
    tensorlease_test_support tensorlease_gpu_support ${arg_LIBRARIES})
  add_dependencies(gpu_tests ${name})
  set_target_properties(${name} PROPERTIES CROSSCOMPILING_EMULATOR "${gpu_launcher}")

  tensorlease_discover_tests(${name} "-Slow*:*MultiGpu*.*" 120 gpu)
  tensorlease_discover_tests(${name} "Slow*-*MultiGpu*.*" 600 gpu slow)
  tensorlease_discover_tests(${name} "*MultiGpu*.*" 120 multi_gpu)
endfunction()

# tensorlease_add_gpu_run(NAME PROGRAM [ARGUMENT...])
#
# Adds a test labelled `gpu` that runs the target PROGRAM, such as an example, through with-gpu.
function(tensorlease_add_gpu_run name program)
  add_dependencies(${program} cuda_sim count-gpus)
  add_dependencies(gpu_tests ${program})
  add_test(NAME ${name} COMMAND ${gpu_launcher} $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS gpu TIMEOUT 120)
endfunction()
