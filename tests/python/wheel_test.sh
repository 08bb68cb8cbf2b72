#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
#
# Builds the wheel as pip does for a user, from a git URL of the working tree. Then uses the wheel
# in clean environments outside the checkout, both as it was built and as auditwheel repairs it.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../../scripts/lib.sh"

need_packages git "${library_packages[@]}"
need_python wheel
unset PYTHONPATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
pip=("$venv/bin/python" -m pip --disable-pip-version-check --no-cache-dir)

git init --quiet source
(cd "$root" && git ls-files -z --cached --others --exclude-standard |
  tar --null --ignore-failed-read -cf - -T -) | tar -xf - -C source
git -C source add --all
git -C source -c user.name=test -c user.email=test@localhost commit --quiet --message snapshot

if "${pip[@]}" wheel ./source -C cmake.define.CMAKE_DISABLE_FIND_PACKAGE_Boost=ON &>refused.log; then
  die "the package was built without Boost"
fi
grep -q 'apt-get install libboost-dev' refused.log || die "no line that installs Boost: $(<refused.log)"

# Optimising would double the time, and change nothing in the packaging.
"${pip[@]}" wheel --quiet --wheel-dir plain -C cmake.define.CMAKE_CXX_FLAGS_RELEASE=-DNDEBUG \
  "git+file://$work/source"
PATH=$venv/bin:$PATH auditwheel repair --wheel-dir repaired plain/*.whl 2>audit.log ||
  die "auditwheel failed: $(<audit.log)"
rm -rf source

for kind in plain repaired; do
  "$venv/bin/python" -m venv --without-pip "$kind/env"
  "${pip[@]}" --python "$kind/env/bin/python" install --quiet --no-index "$kind"/*.whl
  "$kind/env/bin/python" - "$kind" <<'PYTHON'
import importlib.resources, os, subprocess, sys
import tensorlease

domain = tensorlease.Domain()
queue = domain.queue("from-the-wheel")
if os.fork() == 0:
    queue.put({"greeting": domain.copy(b"hello")})
    os._exit(0)
assert bytes(queue.get(timeout=30)["greeting"]) == b"hello"

command = os.path.join(os.path.dirname(sys.executable), "tensorlease")
assert tensorlease.__version__ in subprocess.check_output([command, "--version"], text=True)
assert domain.name in subprocess.check_output([command, "ls"], text=True)

for name in ("py.typed", "_native.pyi", "multiprocessing/__init__.py"):
    assert importlib.resources.files(tensorlease).joinpath(name).is_file(), name
with open("/proc/self/maps") as maps:
    libraries = {line.split()[-1] for line in maps if "libprotobuf" in line}
assert {path.startswith(sys.prefix) for path in libraries} == {sys.argv[1] == "repaired"}, libraries
PYTHON
  say "the $kind wheel works"
done
