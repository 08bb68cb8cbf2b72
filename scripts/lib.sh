# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# shellcheck disable=SC2034  # the scripts that source this file use its variables
#
# This file has the functions that the scripts share. Progress and errors go to standard error, so
# that a script's standard output is its result alone.

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv
as_user=()

# These lists group the Debian packages by the part of the project that needs them.
library_packages=(g++ cmake ninja-build libboost-dev libprotobuf-dev protobuf-compiler libcli11-dev
  nlohmann-json3-dev)
example_packages=(zlib1g-dev)
dataset_package=dataset-fashion-mnist
# The release preset builds the examples, the tests and the benchmarks.
release_packages=("${library_packages[@]}" "${example_packages[@]}" libgtest-dev libgmock-dev
  libdlpack-dev libiceoryx-posh-dev iceoryx)

# These are the supported versions of torch, oldest first. The newest is the one in .venv.
torch_versions=(2.6 2.7 2.8 2.9 2.10 2.11 2.12 2.13 2.14 2.15 2.16)
# These are the supported versions of Python. A final t marks a free-threaded build.
python_versions=(3.11 3.12 3.13 3.14 3.14t 3.15)

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
  say "$@"
  exit 1
}

# refuse MESSAGE: ends a script that was called wrongly, showing the first line of its $usage.
refuse() {
  say "$@"
  head -n 1 <<<"${usage-}" >&2
  exit 2
}

# help_or_refuse ARGUMENT: handles an argument that a script does not know.
help_or_refuse() {
  [[ $1 == -h || $1 == --help ]] || refuse "unknown argument ${1@Q}"
  printf '%s\n' "${usage-}"
  exit 0
}

# in_turn FILE COMMAND...: runs the command under an exclusive lock on FILE.
in_turn() {
  { flock 8 && "${@:2}" 8<&-; } 8<"$1"
}

# need_packages PKG...: installs any of these Debian packages that are missing.
need_packages() { in_turn "$root/scripts" install_packages "$@"; }

install_packages() {
  if ! command -v dpkg-query >/dev/null || ! command -v apt-get >/dev/null; then
    say "this system has no apt-get. Going on as if it has the equivalents of: $*"
    return
  fi

  local package missing=()
  for package in "$@"; do
    if [[ $(dpkg-query -W -f '${db:Status-Abbrev}' "$package" 2>/dev/null) != *[ih]i\ * ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]})) || return 0

  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300)
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "there is no sudo. As root, run: apt-get install ${missing[*]}"
    apt=(sudo "${apt[@]}")
  fi
  say "installing ${missing[*]}"
  "${apt[@]}" update >&2 || say "could not update the package lists; trying those at hand"
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2 ||
    die "could not install ${missing[*]}"
}

# need_python GROUP...: makes .venv, and installs these dependency groups of pyproject.toml in it.
need_python() { in_turn "$root/pyproject.toml" install_python "$@"; }

install_python() {
  local group wanted=()
  for group in "$@"; do
    cmp -s "$root/pyproject.toml" "$venv/.has-$group" || wanted+=("$group")
  done
  ((${#wanted[@]})) || return 0

  local pip=("$venv/bin/python" -m pip --disable-pip-version-check)
  if ! "${pip[@]}" --version &>/dev/null; then
    need_packages python3-venv python3-dev
    python3 -m venv "$venv" || die "could not make $venv"
  fi
  say "installing the Python packages for: ${wanted[*]}"
  # Versions of pip before 25.1 do not support dependency groups.
  "${pip[@]}" install --quiet 'pip>=25.1' >&2 || die "could not update pip"
  (cd "$root" && "${pip[@]}" install --quiet --no-compile "${wanted[@]/#/--group=}" >&2) ||
    die "could not install the Python packages"
  for group in "${wanted[@]}"; do cp "$root/pyproject.toml" "$venv/.has-$group"; done
}

# run_uv ARGUMENT...: runs uv, which is several times as fast as pip here, and stores once the CUDA
# libraries that versions of torch share.
run_uv() {
  local index=${PIP_INDEX_URL-}
  # uv does not read pip's settings.
  [[ $index ]] || index=$("$venv/bin/python" -m pip config get global.index-url 2>/dev/null) || true
  env ${index:+"UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}"} "$venv/bin/uv" --quiet \
    --cache-dir "$root/build/torch/cache" --directory "$root" "$@" >&2
}

# torch_folder TORCH [PYTHON]: prints the folder of the environment that need_torch makes.
torch_folder() { printf '%s\n' "$root/build/torch/$1${2:+-python$2}"; }

# need_torch TORCH [PYTHON]: makes an environment for the tests with that version of torch. It has
# that version of Python from conda-forge, or else the Python of .venv.
need_torch() {
  need_python uv
  mkdir -p "$root/build/torch" || die "cannot create $root/build/torch"
  in_turn "$root/build/torch" install_torch "$@"
}

install_torch() {
  local folder python=$venv/bin/python
  folder=$(torch_folder "$@")
  cmp -s "$root/pyproject.toml" "$folder/.has-tests" && [[ -x $folder/bin/python ]] && return
  if [[ ${2-} ]]; then
    python=$root/build/pythons/$2/bin/python
    need_conda_python "$2"
  fi
  say "installing torch $1${2:+ for Python $2}"
  {
    run_uv venv --allow-existing --python "$python" "$folder" &&
      run_uv pip install --python "$folder/bin/python" --no-build --group matrix "torch==$1.*" &&
      # Torch imports triton if it is installed, and triton turns the GIL on.
      if [[ ${2-} == *t ]]; then run_uv pip uninstall --python "$folder/bin/python" triton; fi
  } || die "could not install torch $1${2:+ for Python $2}"
  cp "$root/pyproject.toml" "$folder/.has-tests"
}

# unless_current STAMP TEXT COMMAND...: runs the command, unless it last succeeded with this text.
unless_current() {
  [[ -f $1 && $(<"$1") == "$2" ]] && return
  rm -f -- "$1"
  "${@:3}"
  printf '%s\n' "$2" >"$1"
}

# conda_environment FOLDER ARGUMENT...: makes an environment of conda-forge's packages, unless the
# folder has those already. Micromamba runs under the command in the array `as_user`, if it has one.
conda_environment() { unless_current "$1/.made-of" "$*" create_environment "$@"; }

create_environment() {
  command -v micromamba >/dev/null ||
    die "micromamba is missing. It needs no root: see https://mamba.readthedocs.io"
  say "installing ${*:2}"
  rm -rf -- "$1"
  "${as_user[@]}" micromamba create --yes --quiet --override-channels --channel conda-forge \
    --prefix "$@" >&2 || die "could not install ${*:2}"
}

# conda_python FOLDER PYTHON [ARGUMENT...]: makes an environment with that version of Python.
conda_python() {
  conda_environment "$1" "python=${2%t}" "python_abi=${2%t}=*_cp${2/./}" "${@:3}"
}

# need_conda_python PYTHON: installs that version of Python in build/pythons/PYTHON. The wheels are
# built with it, and the tests make their virtual environments from it.
need_conda_python() {
  mkdir -p "$root/build/pythons" || die "cannot create $root/build/pythons"
  in_turn "$root/build/pythons" conda_python "$root/build/pythons/$1" "$1"
}

# wheel_for PYTHON: builds the wheel that serves that version of Python, and prints its path.
wheel_for() {
  case $1 in
    3.11) "$root/scripts/wheels" cp311 ;;
    3.14t) "$root/scripts/wheels" cp314t ;;
    *) "$root/scripts/wheels" abi3 ;;
  esac
}

# need_installed TORCH PYTHON: does need_torch, and installs the current wheel in the environment.
need_installed() {
  local wheel
  need_torch "$@"
  wheel=$(wheel_for "$2") || die "could not build the wheel for Python $2"
  in_turn "$root/build/torch" run_uv pip install --python "$(torch_folder "$@")/bin/python" \
    --no-index --reinstall --link-mode copy "$wheel" || die "could not install $wheel"
}

# is_on PRESET VARIABLE: succeeds if the CMake variable is ON in the preset's build.
is_on() { grep -qsxE "$2:[A-Z]+=ON" "$root/build/$1/CMakeCache.txt"; }

# reconfigure PRESET OPTION...: sets options, which the preset's build then keeps.
reconfigure() {
  (cd "$root" && cmake --preset "$@") >&2 || die "could not configure the $1 preset"
}

# need_cuda PRESET: makes sure that the preset's build has the CUDA code and its tests. Without a
# recent CUDA Toolkit, the headers come from NVIDIA's Python package.
need_cuda() {
  build_preset "$1" tensorlease_proto
  is_on "$1" TENSORLEASE_HAS_CUDA && return
  need_python cuda-headers
  local header
  header=$(find "$venv/" -path '*/nvidia/*/include/cudaTypedefs.h' -print -quit)
  reconfigure "$1" -DTENSORLEASE_CUDA=ON "-DTENSORLEASE_CUDA_INCLUDE_DIR=${header%/*}"
  is_on "$1" TENSORLEASE_HAS_CUDA || die "the $1 preset has no CUDA headers, and so no CUDA tests"
}

# build_python_in PRESET TARGET...: adds the Python package to the preset's build.
build_python_in() {
  need_packages "${release_packages[@]}"
  need_python build
  build_preset "$1" tensorlease_proto
  is_on "$1" TENSORLEASE_BUILD_PYTHON ||
    reconfigure "$1" -DTENSORLEASE_BUILD_PYTHON=ON "-DPython_EXECUTABLE=$venv/bin/python"
  build_preset "$@"
  # Without cached bytecode, each import of torch takes several times as long.
  unset PYTHONDONTWRITEBYTECODE
}

# build_python TARGET...: adds the Python package to the release build, and puts it on PYTHONPATH.
build_python() {
  build_python_in release "$@"
  export PYTHONPATH=$root/build/release/python${PYTHONPATH:+:$PYTHONPATH}
}

# build_preset PRESET [TARGET...]: builds in build/PRESET, everything by default. Scripts that run
# at the same time take turns.
build_preset() {
  local preset=$1 folder=$root/build/$1 configure=() targets=()
  shift
  (($# == 0)) || targets=(--target "$@")
  # By default, ccache does not cache a file that uses a precompiled header.
  if command -v ccache >/dev/null; then
    configure=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON)
  fi
  # A build that uses .venv's Python or headers cannot go on once that has been removed.
  if [[ ! -d $venv ]] && grep -qsF "=$venv/" "$folder/CMakeCache.txt"; then configure+=(--fresh); fi

  mkdir -p "$folder" || die "cannot create $folder"
  (
    cd "$root" && flock 9 || exit
    # CMake refuses a cache that was made before the checkout was moved or copied.
    grep -qsxF "CMAKE_HOME_DIRECTORY:INTERNAL=$root" "$folder/CMakeCache.txt" || configure+=(--fresh)
    if [[ ${configure[*]} == *--fresh || ! $folder/build.ninja -nt CMakePresets.json ]]; then
      cmake --preset "$preset" "${configure[@]}" || exit
    fi
    cmake --build --preset "$preset" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
      "${targets[@]}"
  ) >&2 9<"$folder" || die "could not build the $preset preset"
}
