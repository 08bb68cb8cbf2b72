# SPDX-License-Identifier: Apache-2.0
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(iceoryx_posh CONFIG REQUIRED)

add_library(bench_support STATIC support/process.cpp support/rounds.cpp support/suite.cpp)
target_include_directories(bench_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(bench_support PUBLIC Threads::Threads
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)

add_executable(bench_host
  host/contention.cpp
  host/handoff.cpp
  host/iceoryx.cpp
  host/link.cpp
  host/live_tensors.cpp
  host/main.cpp
  host/pair.cpp
  host/random_sizes.cpp
  host/sleeping.cpp
  host/stream.cpp)
target_link_libraries(bench_host PRIVATE
  bench_support tensorlease::tensorlease iceoryx_posh::iceoryx_posh)
# The files of the cases reuse private names such as `rounds`, so they cannot share a unit.
set_target_properties(bench_host PROPERTIES UNITY_BUILD OFF)

if(TARGET tensorlease_gpu_support)
  add_executable(bench_cuda cuda/main.cpp)
  target_link_libraries(bench_cuda PRIVATE
    bench_support tensorlease::tensorlease tensorlease_gpu_support)
endif()
