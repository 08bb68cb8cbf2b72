#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
set -euo pipefail
usage="Usage: tests/wheel/audit.sh WHEEL

Damages copies of an abi3 wheel, to show that each check of packaging/audit.py can fail."
# shellcheck source=tests/wheel/lib.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/lib.sh"

[[ $kind == abi3 ]] || refuse "the wheel must be the abi3 one"
pip_group "$tools" wheel-audit
pip_group "$tools" pytest
WHEEL=$wheel PYTHONPATH=$root/packaging "$tools/bin/python" -m pytest --quiet \
  "$root/tests/wheel/test_audit.py"
