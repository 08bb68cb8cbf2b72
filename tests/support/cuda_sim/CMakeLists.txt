# SPDX-License-Identifier: Apache-2.0
# This library is the simulated driver. It is never installed, and only with-gpu puts it on the
# library path.
add_library(cuda_sim SHARED address_space.cpp captures.cpp control.cpp copies.cpp devices.cpp
  events.cpp graphs.cpp kernels.cpp legacy_ipc.cpp memory.cpp nvml.cpp registration.cpp streams.cpp
  symbols.cpp unsimulated.cpp view.cpp vmm.cpp)
target_link_libraries(cuda_sim PRIVATE tensorlease_cuda_headers Threads::Threads)
target_compile_options(cuda_sim PRIVATE -O1)
# The simulated driver's threads run until the process ends, so it must never be unloaded.
target_link_options(cuda_sim PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic)
set_target_properties(cuda_sim PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/gpu/simulated)
# The simulated driver also stands in for NVML.
add_custom_command(TARGET cuda_sim POST_BUILD COMMAND ${CMAKE_COMMAND} -E create_symlink
  libcuda.so.1 $<TARGET_FILE_DIR:cuda_sim>/libnvidia-ml.so.1)
# clang-tidy looks for its settings beside the unit, which a unity build generates.
configure_file(.clang-tidy .clang-tidy COPYONLY)
