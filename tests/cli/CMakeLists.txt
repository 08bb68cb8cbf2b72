# SPDX-License-Identifier: Apache-2.0
if(NOT TENSORLEASE_BUILD_CLI)
  return()
endif()

tensorlease_add_test(cli_test INTERNAL
  SOURCES command_test.cpp parts_test.cpp ../examples/program.cpp
  LIBRARIES tensorlease_commands nlohmann_json::nlohmann_json)
target_include_directories(cli_test PRIVATE ${PROJECT_SOURCE_DIR}/cli/src)
target_compile_definitions(cli_test PRIVATE
  "PROGRAMS_FOLDER=\"$<TARGET_FILE_DIR:tensorlease_cli>\"")
add_dependencies(cli_test tensorlease_cli)
