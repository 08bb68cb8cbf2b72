# SPDX-License-Identifier: Apache-2.0
# This library stands in for libcudart. It is never installed, and only with-gpu preloads it.
add_library(cudart_sim MODULE devices.cpp errors.cpp events.cpp graphs.cpp kernels.cpp memory.cpp
  properties.cpp runtime.cpp streams.cpp unimplemented.cpp)
target_link_libraries(cudart_sim PRIVATE tensorlease_cuda_headers ${CMAKE_DL_LIBS})
target_compile_options(cudart_sim PRIVATE -O1)
# Every program under with-gpu loads it, so it brings no other library and exports only CUDA's names.
target_link_options(cudart_sim PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(cudart_sim PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/gpu/simulated)
add_dependencies(cudart_sim cuda_sim)
# clang-tidy looks for its settings beside the unit, which a unity build generates.
configure_file(.clang-tidy .clang-tidy COPYONLY)
