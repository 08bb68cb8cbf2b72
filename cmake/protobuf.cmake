# SPDX-License-Identifier: Apache-2.0
# Finds the target protobuf::libprotobuf-lite, and the protoc of the same installation as
# Protobuf_PROTOC_EXECUTABLE. A build that has that target already must also have that variable, or
# the target protobuf::protoc.
if(TARGET protobuf::libprotobuf-lite)
  if(NOT Protobuf_PROTOC_EXECUTABLE AND TARGET protobuf::protoc)
    set(Protobuf_PROTOC_EXECUTABLE protobuf::protoc)
  endif()
  return()
endif()

# A machine may have several installations, so the headers choose one and the rest must lie beside
# them.
find_path(Protobuf_INCLUDE_DIR google/protobuf/message_lite.h PATH_SUFFIXES include
  HINTS ${Protobuf_ROOT} ENV Protobuf_ROOT)
tensorlease_read_version(protobuf_number
  ${Protobuf_INCLUDE_DIR}/google/protobuf/stubs/common.h GOOGLE_PROTOBUF_VERSION)
if(protobuf_number LESS 3012000)
  tensorlease_reject(Protobuf_INCLUDE_DIR "are too old")
  return()
endif()
cmake_path(GET Protobuf_INCLUDE_DIR PARENT_PATH protobuf_prefix)
# The number 3021012 stands for release 21.12. Its first digit is left out, as newer protocs do.
math(EXPR release "${protobuf_number} / 1000 % 1000")
math(EXPR patch "${protobuf_number} % 1000")

if(release GREATER_EQUAL 22)
  # These releases need Abseil, which only their own CMake package links.
  list(APPEND CMAKE_PREFIX_PATH ${protobuf_prefix})
  find_package(Protobuf CONFIG QUIET PATHS ${protobuf_prefix} NO_DEFAULT_PATH)
else()
  find_library(Protobuf_LITE_LIBRARY protobuf-lite NO_DEFAULT_PATH
    PATHS ${protobuf_prefix} PATH_SUFFIXES lib64 lib/${CMAKE_LIBRARY_ARCHITECTURE} lib)
  if(Protobuf_LITE_LIBRARY)
    add_library(protobuf::libprotobuf-lite UNKNOWN IMPORTED)
    set_target_properties(protobuf::libprotobuf-lite PROPERTIES
      IMPORTED_LOCATION ${Protobuf_LITE_LIBRARY}
      INTERFACE_INCLUDE_DIRECTORIES ${Protobuf_INCLUDE_DIR})
  endif()
endif()
find_program(Protobuf_PROTOC_EXECUTABLE protoc NO_DEFAULT_PATH PATHS ${protobuf_prefix}/bin)
find_program(Protobuf_PROTOC_EXECUTABLE protoc)
if(NOT TARGET protobuf::libprotobuf-lite)
  tensorlease_reject(Protobuf_INCLUDE_DIR "have no libprotobuf-lite, or no CMake package for it")
  return()
elseif(NOT Protobuf_PROTOC_EXECUTABLE)
  tensorlease_reject(Protobuf_INCLUDE_DIR "have no protoc")
  return()
endif()

execute_process(COMMAND ${Protobuf_PROTOC_EXECUTABLE} --version
  OUTPUT_VARIABLE protoc_version ERROR_VARIABLE protoc_version OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT protoc_version MATCHES "libprotoc (3\\.)?${release}\\.${patch}([^0-9]|$)")
  set(protoc ${Protobuf_PROTOC_EXECUTABLE})
  unset(Protobuf_PROTOC_EXECUTABLE CACHE)
  message(FATAL_ERROR "The protobuf in ${protobuf_prefix} is release ${release}.${patch}, but "
    "${protoc} says \"${protoc_version}\". Install the protoc of that release (on Debian or Ubuntu "
    "it is in protobuf-compiler), or name it with -DProtobuf_PROTOC_EXECUTABLE=PATH.")
endif()
message(STATUS "protobuf is release ${release}.${patch}, in ${protobuf_prefix}")

# What is installed must find a protobuf outside the system's folders without LD_LIBRARY_PATH.
get_target_property(protobuf_folder protobuf::libprotobuf-lite LOCATION)
cmake_path(GET protobuf_folder PARENT_PATH protobuf_folder)
if(NOT protobuf_prefix STREQUAL /usr)
  list(APPEND CMAKE_INSTALL_RPATH ${protobuf_folder})
endif()
