# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
#
# This file has the functions that the `run` scripts of the Python suites share.

# shellcheck source=scripts/lib.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../../scripts/lib.sh"

# prepare_suite GROUP...: builds the package, and lets Python find it and this folder's modules.
prepare_suite() {
  need_python "$@"
  build_python _native
  PYTHONPATH+=:$root/bench/support
}

# exec_offline COMMAND...: runs the command with loopback as its only network, where the kernel
# allows that. Ray needs this isolation, as it listens on TCP ports.
exec_offline() {
  need_packages iproute2
  local offline=(unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh)
  "${offline[@]}" true 2>/dev/null || offline=()
  exec "${offline[@]}" "$@"
}
