# SPDX-License-Identifier: Apache-2.0
find_package(CLI11 2 CONFIG QUIET)
find_package(nlohmann_json 3.11 CONFIG QUIET)
if(NOT CLI11_FOUND OR NOT nlohmann_json_FOUND)
  message(FATAL_ERROR "The tensorlease command needs CLI11 and nlohmann-json. On Debian or Ubuntu:\n"
    "  sudo apt-get install libcli11-dev nlohmann-json3-dev\n"
    "Or leave it out with -DTENSORLEASE_BUILD_CLI=OFF.")
endif()

# All but the command line, so that tests can link it.
add_library(tensorlease_commands STATIC
  src/doctor.cpp
  src/json.cpp
  src/look.cpp
  src/output.cpp
  src/stress/audit.cpp
  src/stress/catalog_route.cpp
  src/stress/command.cpp
  src/stress/fate.cpp
  src/stress/ledger.cpp
  src/stress/nursery.cpp
  src/stress/routes.cpp
  src/stress/stamp.cpp
  src/stress/supervisor.cpp
  src/stress/topic_route.cpp
  src/stress/watch.cpp
  src/stress/worker.cpp
  src/survey.cpp
  src/trials.cpp)
target_include_directories(tensorlease_commands PUBLIC src)
target_link_libraries(tensorlease_commands
  PUBLIC tensorlease_internal PRIVATE nlohmann_json::nlohmann_json)
set_target_properties(tensorlease_commands PROPERTIES UNITY_BUILD ON)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  target_compile_options(tensorlease_commands PRIVATE -O0)
endif()

add_executable(tensorlease_cli src/main.cpp)
target_link_libraries(tensorlease_cli PRIVATE tensorlease_commands CLI11::CLI11)
target_compile_definitions(tensorlease_cli PRIVATE "TENSORLEASE_VERSION=\"${PROJECT_VERSION}\"")
set_target_properties(tensorlease_cli PROPERTIES OUTPUT_NAME tensorlease)
# Without this, each worker of a storm would bind the symbols again.
target_link_options(tensorlease_cli PRIVATE LINKER:-z,now)
# These run once, and optimising their templates would take longer than building the library.
set_source_files_properties(src/json.cpp src/main.cpp PROPERTIES COMPILE_OPTIONS -O0)
install(TARGETS tensorlease_cli)
