# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# shellcheck disable=SC2034  # the scripts that source this file use its variables
#
# This file starts a check of the wheel that is the script's one argument. It sets `wheel`, its
# `kind`, and `scratch`, an empty folder outside the checkout, which becomes the current one.

# shellcheck source=packaging/toolchain.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../../packaging/toolchain.sh"

(($# == 1)) || refuse "name one wheel"
[[ $1 != -* ]] || help_or_refuse "$1"
[[ -f $1 && $1 == *-manylinux_2_28_*.whl ]] || refuse "${1@Q} is not a wheel from scripts/wheels"
wheel=$(realpath -- "$1")
IFS=- read -r _ _ _ kind _ <<<"${wheel##*/}"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" || exit
need_tools

# install_wheel PYTHON: installs the wheel in the new environment $scratch/env, which also sees the
# packages of that Python.
install_wheel() {
  "$1" -m venv --without-pip --system-site-packages "$scratch/env"
  pip_install "$scratch/env" --no-index "$wheel" || die "could not install $wheel"
}
