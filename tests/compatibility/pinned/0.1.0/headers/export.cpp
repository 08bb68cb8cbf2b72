// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/export.hpp>

#include "checks.hpp"

void use_export_header() {
}
