#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
#
# Configures the project beside made-up installations, and checks which one it takes and what it says
# about one that does not fit.
# Usage: dependencies_test.sh CMAKE COMPILER
set -euo pipefail
cmake=$1 compiler=$(command -v "$2")
source=$(cd "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd -P)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset CMAKE_PREFIX_PATH CONDA_PREFIX

# install_protobuf PREFIX NUMBER PROTOC_VERSION: makes up a protobuf, and Boost beside it.
install_protobuf() {
  mkdir -p "$1"/{bin,lib,include/boost,include/google/protobuf/stubs}
  touch "$1/include/google/protobuf/message_lite.h" "$1/lib/libprotobuf-lite.so"
  echo "#define GOOGLE_PROTOBUF_VERSION $2" >"$1/include/google/protobuf/stubs/common.h"
  echo "#define BOOST_VERSION 107400" >"$1/include/boost/version.hpp"
  printf '#!/bin/sh\necho libprotoc %s\n' "$3" >"$1/bin/protoc"
  chmod +x "$1/bin/protoc"
}

# configure EXPECTED_STATUS OPTION...
configure() {
  local status=0
  rm -f build/CMakeCache.txt
  "$cmake" -S "$source" -B build -G Ninja "-DCMAKE_CXX_COMPILER=$compiler" -DTENSORLEASE_CUDA=OFF \
    -DTENSORLEASE_BUILD_CLI=OFF "${@:2}" &>output || status=$?
  ((status == $1)) || fail "CMake ended with status $status"
}

fail() {
  echo "FAILED: $*. CMake said: $(<output)" >&2
  exit 1
}

# CMake wraps its messages at any space.
expect_output() { [[ $(tr -s ' \n' ' ' <output) == *"$1"* ]] || fail "CMake did not say \"$1\""; }
expect_in_build() { grep -qF -- "$1" build/build.ninja || fail "the build does not use $1"; }

install_protobuf "old one" 3012004 3.12.4
install_protobuf new 5028003 28.3
mkdir -p new/lib/cmake/protobuf
cat >new/lib/cmake/protobuf/protobuf-config.cmake <<CMAKE
add_library(protobuf::libprotobuf-lite SHARED IMPORTED)
set_target_properties(protobuf::libprotobuf-lite PROPERTIES
  IMPORTED_LOCATION "$scratch/new/lib/libprotobuf-lite.so" INTERFACE_LINK_LIBRARIES made_up_abseil)
CMAKE

# The first headers decide, although the other installation has the package and the protoc on PATH.
PATH=$scratch/new/bin:$PATH configure 0 "-DCMAKE_PREFIX_PATH=$scratch/old one;$scratch/new"
expect_in_build "old one/bin/protoc"
expect_in_build "old one/lib/libprotobuf-lite.so"
grep -qF "$scratch/old one/lib" build/cmake_install.cmake || fail "the run path lacks protobuf"

configure 0 "-DCMAKE_PREFIX_PATH=$scratch/new;$scratch/old one"
expect_in_build new/bin/protoc
expect_in_build -lmade_up_abseil

configure 1 "-DCMAKE_PREFIX_PATH=$scratch/new" "-DProtobuf_PROTOC_EXECUTABLE=$scratch/old one/bin/protoc"
expect_output "is release 28.3, but $scratch/old one/bin/protoc says \"libprotoc 3.12.4\""

install_protobuf ancient 3011004 3.11.4
echo "#define BOOST_VERSION 107100" >ancient/include/boost/version.hpp
configure 1 "-DCMAKE_PREFIX_PATH=$scratch/ancient"
expect_output "with protoc (the headers in $scratch/ancient/include are too old)"
expect_output "conda install -c conda-forge libprotobuf libboost-headers"
[[ -d ${compiler%/*}/../conda-meta ]] ||
  expect_output "sudo apt-get install libprotobuf-dev protobuf-compiler libboost-dev"

# A compiler in a conda environment takes that environment's libraries, and never the system's.
mkdir -p conda/{bin,conda-meta}
printf '#!/bin/sh\nexec "%s" "$@"\n' "$compiler" >conda/bin/c++
chmod +x conda/bin/c++
compiler=$scratch/conda/bin/c++
rm -r build
configure 1 -DTENSORLEASE_BUILD_CLI=ON
expect_output "conda install -c conda-forge libprotobuf libboost-headers cli11 nlohmann_json"
install_protobuf conda 3014000 3.14.0
configure 0
expect_in_build conda/bin/protoc
