# The example calls the driver itself, so it links the real driver, or the simulated driver in a
# build with tests.
find_library(CUDA_DRIVER_LIBRARY cuda
  HINTS ${TENSORLEASE_CUDA_INCLUDE_DIR}/.. PATH_SUFFIXES lib64/stubs lib/stubs)
if(NOT CUDA_DRIVER_LIBRARY AND NOT TENSORLEASE_BUILD_TESTS)
  return()
endif()

add_executable(gpu_example gpu_example.cpp)
target_link_libraries(gpu_example PRIVATE tensorlease::tensorlease tensorlease_cuda_headers)
if(TENSORLEASE_BUILD_TESTS)
  target_link_libraries(gpu_example PRIVATE "-L$<TARGET_FILE_DIR:cuda_sim>" -l:libcuda.so.1)
  add_dependencies(gpu_example cuda_sim)
else()
  target_link_libraries(gpu_example PRIVATE ${CUDA_DRIVER_LIBRARY})
endif()
