#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
set -euo pipefail
# shellcheck source=packaging/toolchain.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../../packaging/toolchain.sh"

usage="Usage: tests/wheel/publishing.sh

Checks the workflow with actionlint, and that cibuildwheel accepts its configuration and would build
the right wheels. It builds and publishes nothing."
(($# == 0)) || help_or_refuse "$1"

need_tools
conda_environment "$work/actionlint" actionlint=1.7.12
pip_group "$tools" cibuildwheel
cd "$root"
"$work/actionlint/bin/actionlint" .github/workflows/*.yml
"$tools/bin/python" -m cibuildwheel --print-build-identifiers --platform linux --archs x86_64,aarch64 |
  sort | diff - <(printf '%s\n' cp3{11,12,13,14,14t}-manylinux_{x86_64,aarch64} | sort) ||
  die "cibuildwheel would build other wheels"
say "the workflow and cibuildwheel's configuration are valid"
