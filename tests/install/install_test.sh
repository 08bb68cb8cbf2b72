#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
#
# Installs a build, and uses it as a user would.
# Usage: install_test.sh BUILD_FOLDER CONFIGURATION CMAKE COMPILER
set -euo pipefail
build=$1 configuration=$2 cmake=$3 compiler=$4
source=$(cd "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd -P)

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

scratch=$(mktemp -d)
trap 'wait; rm -rf "$scratch"' EXIT
cd "$scratch"

# The package must work wherever it is moved.
prefix="$scratch/moved prefix"
"$cmake" --install "$build" --config "$configuration" --prefix "$scratch/prefix"
mv prefix "$prefix"
if grep -rIlF -e "$source/" -e "$build/" "$prefix"; then fail "those files point into the checkout"; fi

for header in "$source"/*/include/tensorlease/*.hpp; do
  [[ -f $prefix/include/tensorlease/${header##*/} ]] || fail "${header##*/} is not installed"
done
for header in "$prefix"/include/tensorlease/*.hpp; do
  name=tensorlease/${header##*/}
  "$compiler" -std=c++20 -Wall -Wextra -Wpedantic -Werror -fsyntax-only -I "$prefix/include" \
    -MD -MF included -x c++ - <<<"#include <$name>" || fail "$name does not compile alone"
  if grep -E '/(boost/|uv\.h|uv/|google/protobuf/|cuda[a-z_]*\.h\b)|\.pb\.h' included; then
    fail "$name includes those headers of a dependency"
  fi
done

cp -r "$source/tests/install/project" .
cp "$source"/examples/{producer,consumer}.cpp project
"$cmake" -S project -B build -G Ninja -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_CXX_COMPILER="$compiler"
"$cmake" --build build --parallel 1
[[ $(ldd build/consumer) == *"$prefix/"* ]] || fail "the consumer does not load the installed library"

domain=install-test-$$-$RANDOM
timeout 30 build/producer "$domain" &
timeout 30 build/consumer "$domain" >output || fail "the consumer ended with status $?"
wait $! || fail "the producer ended with status $?"
diff <(printf '786432 bytes of %d\n' {0..19}) output || fail "the consumer printed something else"

if [[ -e $build/bin/tensorlease ]]; then
  timeout 60 "$prefix/bin/tensorlease" stress --kills 20 --max-recovery 10 ||
    fail "the installed command ended with status $?"
fi
