#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
set -euo pipefail
usage="Usage: tests/wheel/other_protobufs.sh WHEEL

Runs a cp311 or abi3 wheel in one process with TensorFlow, and with ONNX Runtime, in both orders of
import. Each of them brings a protobuf of its own."
# shellcheck source=tests/wheel/lib.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/lib.sh"

[[ $kind != cp314t ]] || refuse "TensorFlow has no wheel for free-threaded Python"
python=$work/other-protobufs/$kind
conda_python "$python" "$(python_for "$kind")"
pip_group "$python" other-protobufs
install_wheel "$python/bin/python"
unset PYTHONDONTWRITEBYTECODE

for other in tensorflow onnxruntime; do
  for order in "$other tensorlease" "tensorlease $other"; do
    # shellcheck disable=SC2086  # the order is two arguments
    timeout 300 env/bin/python "$root/tests/wheel/other_protobufs.py" $order &>log ||
      die "failed with the imports $order: $(<log)"
  done
  say "${wheel##*/} works beside $(tail -n 1 log)"
done
