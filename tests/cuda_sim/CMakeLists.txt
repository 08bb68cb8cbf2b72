# SPDX-License-Identifier: Apache-2.0
tensorlease_add_gpu_test(cuda_sim_test STANDALONE
  SOURCES blocking_test.cpp calls_test.cpp captures_test.cpp death_test.cpp devices_test.cpp
    events_test.cpp handles_test.cpp memory_test.cpp registration_test.cpp streams_test.cpp
  LIBRARIES tensorlease_gpu_sharing)

# A real driver compiles the kernels when it loads them. The simulated driver does not, so the PTX
# assembler checks them.
find_program(PTXAS ptxas HINTS ${TENSORLEASE_CUDA_INCLUDE_DIR}/../bin)
if(PTXAS)
  set(header ${PROJECT_SOURCE_DIR}/tests/support/gpu/kernels.hpp)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
  file(READ ${header} text)
  string(REGEX REPLACE ".*R\"ptx\\((.*)\\)ptx\".*" "\\1" text "${text}")
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/kernels.ptx "${text}")
  add_test(NAME GpuKernels.Assemble COMMAND ${PTXAS} --warning-as-error -arch=sm_90 kernels.ptx)
  set_tests_properties(GpuKernels.Assemble PROPERTIES LABELS cpu)
endif()
