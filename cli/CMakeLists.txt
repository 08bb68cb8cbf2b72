# SPDX-License-Identifier: Apache-2.0
# This library has everything but the parsing of the command line, so that tests can link it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/main.cpp$")
add_library(tensorlease_commands STATIC ${sources})
tensorlease_compile_layer(tensorlease_commands tensorlease/ipc/domain_state.hpp)
# Before glibc 2.34, the timers are in librt.
target_link_libraries(tensorlease_commands
  PUBLIC tensorlease_internal PRIVATE nlohmann_json::nlohmann_json rt)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  target_compile_options(tensorlease_commands PRIVATE -O0)
endif()

add_executable(tensorlease_cli src/main.cpp)
target_include_directories(tensorlease_cli PRIVATE src)
target_link_libraries(tensorlease_cli PRIVATE tensorlease_commands CLI11::CLI11)
target_compile_definitions(tensorlease_cli PRIVATE "TENSORLEASE_VERSION=\"${PROJECT_VERSION}\"")
set_target_properties(tensorlease_cli PROPERTIES OUTPUT_NAME tensorlease)
# Without eager binding, each worker process of `tensorlease stress` would bind the symbols again.
target_link_options(tensorlease_cli PRIVATE LINKER:-z,now)
# These files run once, and optimising their templates would take longer than building the library.
set_source_files_properties(src/json.cpp src/main.cpp PROPERTIES
  COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
install(TARGETS tensorlease_cli)
