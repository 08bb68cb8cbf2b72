#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
set -euo pipefail
usage="Usage: tests/wheel/old_glibc.sh WHEEL

Runs trial.py and a short storm with an x86-64 wheel on the libraries of RHEL 8: glibc 2.28, and the
C++ runtime of GCC 8.5. The kernel is this machine's."
# shellcheck source=tests/wheel/lib.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/lib.sh"

version=$(python_for "$kind")
old=$work/old-system python=$root/build/pythons/$version
conda_environment "$old" sysroot_linux-64=2.28 libgcc-ng=8.5.0 libstdcxx-ng=8.5.0
need_conda_python "$version"
install_wheel "$python/bin/python"

# Conda's Python names its own folder of libraries, which has a new C++ runtime, so the loader is
# told to ignore that.
glibc=$old/x86_64-conda-linux-gnu/sysroot/lib64
launcher=("$glibc/ld-linux-x86-64.so.2" --inhibit-cache --inhibit-rpath ''
  --library-path "$glibc:$old/lib:$python/lib")
export LD_DEBUG=files LD_DEBUG_OUTPUT=$scratch/loaded
"${launcher[@]}" env/bin/python "$root/tests/wheel/trial.py" "${launcher[@]}"
"${launcher[@]}" env/bin/tensorlease stress --kills 20 --max-recovery 30 --patience 60 >storm.log ||
  die "the storm failed: $(<storm.log)"
unset LD_DEBUG LD_DEBUG_OUTPUT

# Each process has logged the files that it loaded.
loaded=$(sed -n 's/.*calling init: //p' loaded.* | sort -u | xargs -d '\n' realpath)
for name in libc-2.28.so libstdc++.so.6.0.25; do
  grep -qF "/$name" <<<"$loaded" || die "$name was not loaded, but these were: $loaded"
done
runtime='/(ld-|libc[.-]|libm[.-]|libpthread|libdl|librt|libstdc\+\+|libgcc_s)[^/]*$'
if foreign=$(grep -E "$runtime" <<<"$loaded" | grep -vF "$(realpath "$old")/"); then
  die "newer libraries were loaded: $foreign"
fi
say "${wheel##*/} works on glibc 2.28 and the libstdc++ of GCC 8.5"
