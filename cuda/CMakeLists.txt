# The build needs only the CUDA Toolkit's headers, since the driver is loaded when it is first used.
option(TENSORLEASE_CUDA "Share GPU tensors, if the CUDA Toolkit's headers are found" ON)
set(TENSORLEASE_HAS_CUDA OFF)
if(TENSORLEASE_CUDA)
  find_path(TENSORLEASE_CUDA_INCLUDE_DIR cudaTypedefs.h
    PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include targets/sbsa-linux/include
    HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
    PATHS /usr/local/cuda /opt/cuda)
  tensorlease_read_version(version ${TENSORLEASE_CUDA_INCLUDE_DIR}/cuda.h CUDA_VERSION)
  if(version GREATER_EQUAL 12050)
    set(TENSORLEASE_HAS_CUDA ON)
  endif()
endif()
set(TENSORLEASE_HAS_CUDA ${TENSORLEASE_HAS_CUDA} CACHE INTERNAL "")

tensorlease_add_layer(cuda tensorlease/ipc/domain_state.hpp src/backend.cpp src/memory/fd_store.cpp)
target_link_libraries(tensorlease_cuda PUBLIC tensorlease_ipc ${CMAKE_DL_LIBS})
# The descriptor store and the backend register themselves, also in a program that links the static
# library and calls nothing in this layer.
target_link_options(tensorlease_cuda INTERFACE
  LINKER:--undefined=tensorlease_register_fd_store LINKER:--undefined=tensorlease_register_cuda)

if(NOT TENSORLEASE_HAS_CUDA)
  message(STATUS "CUDA is off: it needs TENSORLEASE_CUDA=ON and the headers of CUDA 12.5 or later")
  target_sources(tensorlease_cuda PRIVATE src/off.cpp)
  return()
endif()

message(STATUS "CUDA is on, with the headers in ${TENSORLEASE_CUDA_INCLUDE_DIR}")
add_library(tensorlease_cuda_headers INTERFACE)
target_include_directories(tensorlease_cuda_headers SYSTEM INTERFACE ${TENSORLEASE_CUDA_INCLUDE_DIR})
target_link_libraries(tensorlease_cuda PRIVATE tensorlease_cuda_headers)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(backend|fd_store|off).cpp$")
target_sources(tensorlease_cuda PRIVATE ${sources})
