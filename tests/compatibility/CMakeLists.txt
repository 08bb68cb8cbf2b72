# SPDX-License-Identifier: Apache-2.0
# The target `compatibility` builds the programs of each pinned release in compatibility/VERSION,
# against today's public headers and shared library. test_programs.py runs them.
find_package(ZLIB REQUIRED)
find_package(CLI11 CONFIG REQUIRED)

# A pinned source cannot be corrected, so a new warning in it must not stop the build.
set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
set(CMAKE_UNITY_BUILD OFF)
add_custom_target(compatibility)

# Builds the program NAME in the current `release`'s folder, and names its target in `program`.
function(add_program name)
  set(program compatibility_${release}_${name})
  add_executable(${program} ${ARGN})
  target_link_libraries(${program} PRIVATE tensorlease::tensorlease)
  set_target_properties(${program} PROPERTIES OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/compatibility/${release})
  add_dependencies(compatibility ${program})
  set(program ${program} PARENT_SCOPE)
endfunction()

file(GLOB releases CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/pinned pinned/*)
foreach(release IN LISTS releases)
  # Each of these sources includes one header, and uses all the names that the release had in it.
  file(GLOB headers CONFIGURE_DEPENDS pinned/${release}/headers/*.cpp)
  add_program(headers templates.cpp ${headers})
  target_include_directories(${program} PRIVATE .)
  target_compile_options(${program} PRIVATE
    -Werror=narrowing -Wno-missing-field-initializers -Wno-unused-variable)
  add_program(dlpack_first templates.cpp)
  target_compile_definitions(${program} PRIVATE DLPACK_COMES_FIRST)

  set(examples pinned/${release}/examples)
  add_program(snippet pinned/${release}/tests/examples/snippet_test.cpp)
  add_program(producer ${examples}/producer.cpp)
  add_program(consumer ${examples}/consumer.cpp)

  set(mnist ${examples}/fashion_mnist)
  add_program(fashion_mnist_loader ${mnist}/loader.cpp ${mnist}/dataset.cpp ${mnist}/feed.cpp)
  target_link_libraries(${program} PRIVATE ZLIB::ZLIB)
  add_program(fashion_mnist_trainer ${mnist}/trainer.cpp ${mnist}/softmax.cpp ${mnist}/feed.cpp)
  target_link_libraries(${program} PRIVATE CLI11::CLI11)
  target_compile_options(${program} PRIVATE -fopenmp-simd)

  if(TENSORLEASE_HAS_CUDA)
    add_program(gpu_example ${examples}/cuda/gpu_example.cpp)
    target_link_libraries(${program} PRIVATE
      tensorlease_cuda_headers "-L$<TARGET_FILE_DIR:cuda_sim>" -l:libcuda.so.1)
    add_dependencies(${program} cuda_sim count-gpus)
  endif()
endforeach()
