#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
#
# Builds and installs with the active conda environment's CMake and then with its pip, and uses both
# results. scripts/source-builds runs it.
# Usage: source_test.sh BUILD_FOLDER
set -euo pipefail
build=$1
here=$(cd "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
export CMAKE_GENERATOR=Ninja CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export CXXFLAGS="${CXXFLAGS-} -Werror"

# CMake and pip each configure afresh, but in one folder, so that the library is compiled once.
rm -f "$build/CMakeCache.txt"
cmake -S "$here/../.." -B "$build"
cmake --build "$build"
compiler=$(sed -n 's/^CMAKE_CXX_COMPILER:[A-Z]*=//p' "$build/CMakeCache.txt")
"$here/install_test.sh" "$build" Release cmake "$compiler"

rm "$build/CMakeCache.txt"
CXX=$compiler python -m pip install --config-settings "build-dir=$build" "$here/../.."

# The package must work when the environment is not active, as under a batch system.
inactive=(env --ignore-environment --chdir=/)
"${inactive[@]}" "$CONDA_PREFIX/bin/python" "$here/../wheel/trial.py"
"${inactive[@]}" "$CONDA_PREFIX/bin/python" "$here/loaded_libraries.py"
"${inactive[@]}" timeout 60 "$CONDA_PREFIX/bin/tensorlease" stress --kills 20 --max-recovery 10
