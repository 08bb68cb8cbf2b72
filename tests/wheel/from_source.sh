#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../../scripts/lib.sh"

usage="Usage: tests/wheel/from_source.sh

Builds the package as pip does for a user, with the system's compiler and libraries, and runs
trial.py with it outside the checkout. It needs no micromamba. pip gets a git URL of the files in the
source distribution, so this also shows that those are complete."
(($# == 0)) || help_or_refuse "$1"

need_packages git "${library_packages[@]}"
need_python wheel-build
unset PYTHONPATH
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$venv/bin/python" -m build --quiet --no-isolation --sdist --outdir . "$root" >&2
git init --quiet source
tar -xf tensorlease-*.tar.gz -C source --strip-components=1
git -C source add --all
git -C source -c user.name=test -c user.email=test@localhost commit --quiet --message snapshot

"$venv/bin/python" -m venv --without-pip env
install=("$venv/bin/python" -m pip --disable-pip-version-check --no-cache-dir --python env/bin/python
  install)
if "${install[@]}" ./source -C cmake.define.CMAKE_DISABLE_FIND_PACKAGE_CLI11=ON &>refused.log; then
  die "the package was built without CLI11"
fi
grep -q 'apt-get install libcli11-dev' refused.log || die "no line installs CLI11: $(<refused.log)"

# Optimising would double the time, and change nothing in the packaging.
"${install[@]}" --quiet -C cmake.define.CMAKE_CXX_FLAGS_RELEASE=-DNDEBUG "git+file://$scratch/source"
rm -rf source
env/bin/python "$root/tests/wheel/trial.py"
say "the package that pip built from source works"
