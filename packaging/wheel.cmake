# SPDX-License-Identifier: Apache-2.0
# Makes a build fit for a manylinux wheel. scripts/wheels and cibuildwheel name this file in
# CMAKE_PROJECT_tensorlease_INCLUDE, and set these variables:
#
#   TENSORLEASE_LIBRARIES      the conda environment that has the packages of libraries.txt
#   TENSORLEASE_OLD_LIBSTDCXX  a folder from old_libstdcxx.py, unless the compiler is manylinux's own
list(PREPEND CMAKE_PREFIX_PATH ${TENSORLEASE_LIBRARIES})
set(Protobuf_PROTOC_EXECUTABLE ${TENSORLEASE_LIBRARIES}/bin/protoc)
# These headers serve every architecture.
set(TENSORLEASE_CUDA_INCLUDE_DIR ${TENSORLEASE_LIBRARIES}/targets/x86_64-linux/include)
# Without this header, valgrind's leak check would fill a domain's whole file.
find_file(valgrind_header valgrind/valgrind.h PATHS ${TENSORLEASE_LIBRARIES}/include
  NO_DEFAULT_PATH REQUIRED)
add_compile_options(-ffunction-sections -fdata-sections -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)

include(FetchContent)
if(TENSORLEASE_PREBUILT)
  # Only the module is compiled, and it does not use protobuf.
  add_library(protobuf::libprotobuf-lite INTERFACE IMPORTED)
else()
  FetchContent_Declare(protobuf EXCLUDE_FROM_ALL SYSTEM
    URL https://deb.debian.org/debian/pool/main/p/protobuf/protobuf_3.21.12.orig.tar.gz
        https://github.com/protocolbuffers/protobuf/archive/refs/tags/v3.21.12.tar.gz
    URL_HASH SHA256=930c2c3b5ecc6c9c12615cf5ad93f1cd6e12d0aba862b572e076259970ac3a53)
  foreach(option IN ITEMS BUILD_PROTOC_BINARIES BUILD_SHARED_LIBS BUILD_TESTS INSTALL WITH_ZLIB)
    set(protobuf_${option} OFF CACHE INTERNAL "")
  endforeach()
  set(CMAKE_WARN_DEPRECATED OFF CACHE INTERNAL "")
  FetchContent_MakeAvailable(protobuf)
  set_target_properties(libprotobuf-lite PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_options(libprotobuf-lite PRIVATE -w)
endif()

# Only the tests that scripts/test-aarch64 builds ask for this package.
set(INSTALL_GTEST OFF CACHE INTERNAL "")
FetchContent_Declare(GTest EXCLUDE_FROM_ALL SYSTEM OVERRIDE_FIND_PACKAGE
  URL https://deb.debian.org/debian/pool/main/g/googletest/googletest_1.12.1.orig.tar.gz
      https://github.com/google/googletest/archive/refs/tags/release-1.12.1.tar.gz
  URL_HASH SHA256=81964fe578e9bd7c94dfdb09c8e4d6e6759e19967e397dbea48d1c10e45d0df2)

# This function runs at the end of the top CMakeLists.txt, when the targets exist.
function(tensorlease_adapt_targets)
  if(NOT TENSORLEASE_HAS_CUDA)
    message(FATAL_ERROR "A wheel must have CUDA support. It needs TENSORLEASE_CUDA=ON, and the "
      "headers in ${TENSORLEASE_CUDA_INCLUDE_DIR}")
  endif()
  set(exports ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  foreach(target IN ITEMS tensorlease _native)
    if(TARGET ${target})
      target_link_options(${target} PRIVATE -Wl,--gc-sections -Wl,--version-script=${exports})
      set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${exports})
      if(TENSORLEASE_OLD_LIBSTDCXX)
        target_link_options(${target} PRIVATE -L${TENSORLEASE_OLD_LIBSTDCXX})
        set_property(TARGET ${target} APPEND PROPERTY
          LINK_DEPENDS ${TENSORLEASE_OLD_LIBSTDCXX}/libstdc++.so)
      endif()
    endif()
  endforeach()
  if(TARGET tensorlease)
    target_link_options(tensorlease PRIVATE -Wl,--no-undefined)
  endif()
  # The command shares its process with no other C++, so it can have a runtime of its own.
  if(TARGET tensorlease_cli)
    target_link_options(tensorlease_cli PRIVATE
      -static-libstdc++ -Wl,--gc-sections -Wl,--version-script=${exports})
  endif()
  # The tests include the system's dlpack.h, and the sysroot has none.
  if(TENSORLEASE_BUILD_TESTS)
    target_include_directories(tensorlease_test_support SYSTEM INTERFACE third_party)
  endif()
endfunction()
cmake_language(DEFER CALL tensorlease_adapt_targets)
