# SPDX-License-Identifier: Apache-2.0
# Finds the libraries that the build needs, or stops and prints the commands that install the missing
# ones.
find_package(Threads REQUIRED)

# Conda's compilers bring a C library of their own, so they cannot use the headers under /usr.
cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH compiler_prefix)
cmake_path(GET compiler_prefix PARENT_PATH compiler_prefix)
if(EXISTS ${compiler_prefix}/conda-meta)
  list(APPEND CMAKE_PREFIX_PATH ${compiler_prefix})
  list(APPEND CMAKE_IGNORE_PATH / /usr /usr/include)
endif()
# Any other compiler takes from the active conda environment only what the system lacks.
list(APPEND CMAKE_SYSTEM_PREFIX_PATH $ENV{CONDA_PREFIX})

set(missing "")
set(missing_debian "")
set(missing_conda "")
set(rejection "")
macro(tensorlease_report_missing name debian conda)
  string(APPEND missing "\n  ${name}${rejection}")
  set(rejection "")
  string(APPEND missing_debian " ${debian}")
  string(APPEND missing_conda " ${conda}")
endmacro()

# Gives the next report the reason why the headers in `variable` will not do, and forgets them, so that
# the next run looks again.
function(tensorlease_reject variable reason)
  if(${variable})
    set(rejection " (the headers in ${${variable}} ${reason})" PARENT_SCOPE)
  endif()
  unset(${variable} CACHE)
endfunction()

# Sets `variable` to the number that a header defines as `macro`, or to 0 if there is no such header.
function(tensorlease_read_version variable header macro)
  set(number 0)
  if(EXISTS ${header})
    file(STRINGS ${header} line REGEX "define ${macro} ")
    string(REGEX MATCH "[0-9]+" number "${line}")
  endif()
  set(${variable} ${number} PARENT_SCOPE)
endfunction()

include(${CMAKE_CURRENT_LIST_DIR}/protobuf.cmake)
if(NOT TARGET protobuf::libprotobuf-lite OR NOT Protobuf_PROTOC_EXECUTABLE)
  tensorlease_report_missing("protobuf 3.12 or later, with protoc"
    "libprotobuf-dev protobuf-compiler" libprotobuf)
endif()

# Only Boost's headers are needed, and conda's libboost-headers has no CMake package.
if(NOT TARGET Boost::headers)
  find_path(Boost_INCLUDE_DIR boost/version.hpp PATH_SUFFIXES include
    HINTS ${Boost_ROOT} ${BOOST_ROOT} ENV Boost_ROOT ENV BOOST_ROOT)
  tensorlease_read_version(boost_version ${Boost_INCLUDE_DIR}/boost/version.hpp BOOST_VERSION)
  if(boost_version GREATER_EQUAL 107400)
    add_library(Boost::headers INTERFACE IMPORTED)
    target_include_directories(Boost::headers INTERFACE ${Boost_INCLUDE_DIR})
  else()
    tensorlease_reject(Boost_INCLUDE_DIR "are too old")
    tensorlease_report_missing("Boost 1.74 or later" libboost-dev libboost-headers)
  endif()
endif()

# A package from another prefix would put that prefix's protobuf and Boost on the include path, so
# the one beside protobuf is preferred.
if(TENSORLEASE_BUILD_CLI)
  find_package(CLI11 2.1 CONFIG QUIET HINTS ${protobuf_prefix})
  find_package(nlohmann_json 3.10.5 CONFIG QUIET HINTS ${protobuf_prefix})
  set(only "for the command, which -DTENSORLEASE_BUILD_CLI=OFF leaves out")
  if(NOT CLI11_FOUND)
    tensorlease_report_missing("CLI11 2.1 or later, ${only}" libcli11-dev cli11)
  endif()
  if(NOT nlohmann_json_FOUND)
    tensorlease_report_missing("nlohmann_json 3.10.5 or later, ${only}"
      nlohmann-json3-dev nlohmann_json)
  endif()
endif()
if(TENSORLEASE_BUILD_TESTS)
  find_package(GTest CONFIG QUIET HINTS ${protobuf_prefix})
  if(NOT TARGET GTest::gmock)
    tensorlease_report_missing("GoogleTest and GoogleMock, for the tests"
      "libgtest-dev libgmock-dev" "gtest gmock")
  endif()
endif()

if(missing)
  set(remedy "In a conda environment:\n  conda install -c conda-forge${missing_conda}")
  if(EXISTS ${compiler_prefix}/conda-meta)
    string(PREPEND remedy "The compiler is conda's, which cannot use the system's libraries. ")
  else()
    string(PREPEND remedy "On Debian or Ubuntu:\n  sudo apt-get install${missing_debian}\n")
  endif()
  message(FATAL_ERROR "tensorlease needs libraries that were not found:${missing}\n${remedy}")
endif()
