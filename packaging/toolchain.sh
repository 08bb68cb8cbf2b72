# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
#
# This file has the functions that set up the wheels' toolchain under build/wheels, and build the
# library with it.

# shellcheck source=scripts/lib.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../scripts/lib.sh"

work=$root/build/wheels
tools=$work/tools

# The caller's flags, such as an active conda environment's -march and -rpath, must not reach a wheel.
unset CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CPATH CPLUS_INCLUDE_PATH LIBRARY_PATH LD_RUN_PATH \
  CMAKE_ARGS CMAKE_PREFIX_PATH CMAKE_TOOLCHAIN_FILE CONDA_PREFIX PYTHONHOME PYTHONPATH
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} PYTHONNOUSERSITE=1

# pip_group FOLDER GROUP: installs a dependency group of pyproject.toml in an environment.
pip_group() {
  unless_current "$1/.has-$2" "$(sha256sum <"$root/pyproject.toml")" install_group "$@"
}

install_group() {
  (cd "$root" && pip_install "$1" --group "$2") || die "could not install the packages for $2"
}

# pip_install FOLDER ARGUMENT...: runs pip for an environment, which need not have one of its own.
pip_install() {
  "$tools/bin/python" -m pip --python "$1/bin/python" install --quiet --no-compile \
    --disable-pip-version-check --root-user-action=ignore --no-warn-script-location "${@:2}" >&2
}

# Installs what every architecture needs, and puts CMake and Ninja on PATH. Scripts that run at the
# same time take turns from here on.
need_tools() {
  mkdir -p "$work" || die "cannot create $work"
  exec 9<"$work"
  flock 9
  conda_environment "$tools" cmake=4.2.3 ninja=1.13.2 python=3.12 pip=26.2.1
  PATH=$tools/bin:$PATH
}

# python_for KIND: prints the version of Python that a kind of wheel is built for.
python_for() {
  case $1 in
    cp311) echo 3.11 ;;
    abi3) echo 3.12 ;;
    cp314t) echo 3.14t ;;
  esac
}

# need_compiler ARCH: installs the compiler and the libraries, and sets `definitions` to the CMake
# variables that use them.
need_compiler() {
  local platform=linux-${1/x86_64/64} folder=$work/$1 libraries
  local prefix=$folder/compiler/bin/$1-conda-linux-gnu-
  mapfile -t libraries < <(grep -v '^#' "$root/packaging/libraries.txt")
  conda_environment "$work/libraries" "${libraries[@]}"
  conda_environment "$folder/compiler" "gxx_impl_$platform=14.3.0" "sysroot_$platform=2.28"
  unless_current "$folder/compiler/.adapted" "$(sha256sum <"$root/packaging/old_libstdcxx.py")" \
    adapt_compiler "$folder" "${prefix}g++"
  definitions=(
    "CMAKE_C_COMPILER=${prefix}gcc" "CMAKE_CXX_COMPILER=${prefix}g++"
    "CMAKE_PROJECT_tensorlease_INCLUDE=$root/packaging/wheel.cmake"
    "TENSORLEASE_LIBRARIES=$work/libraries" "TENSORLEASE_OLD_LIBSTDCXX=$folder/old-libstdcxx")
}

adapt_compiler() {
  # Conda's GCC would write its own folder into each file's search path for libraries.
  sed -i 's/%{!static:-rpath [^}]*}//' "$("$2" -print-file-name=specs)"
  "$tools/bin/python" "$root/packaging/old_libstdcxx.py" "$2" "$1/old-libstdcxx" ||
    die "could not make the stub of an old libstdc++"
}

# configure_library ARCH: configures the build of the library in build/wheels/ARCH/library.
configure_library() {
  need_compiler "$1"
  [[ $1 == "$(uname -m)" ]] || definitions+=(CMAKE_SYSTEM_NAME=Linux "CMAKE_SYSTEM_PROCESSOR=$1")
  unless_current "$work/$1/library/.configured" "${definitions[*]}" run_cmake "$1" --fresh
}

run_cmake() {
  cmake --log-level=WARNING -G Ninja -S "$root" -B "$work/$1/library" "${definitions[@]/#/-D}" \
    "${@:2}" >&2 || die "could not configure the library for $1"
}

# build_library ARCH: builds the library and the command, and installs them in
# build/wheels/ARCH/installed.
build_library() {
  configure_library "$1"
  say "building the library and the command for $1"
  { cmake --build "$work/$1/library" --target tensorlease tensorlease_cli &&
    cmake --install "$work/$1/library" --prefix "$work/$1/installed" --strip >/dev/null; } >&2 ||
    die "could not build the library for $1"
}
