// SPDX-License-Identifier: Apache-2.0
// The macro that exports a symbol from the shared library.
#pragma once

/// Marks what the shared library exports. Everything else is hidden.
#define TENSORLEASE_API __attribute__((visibility("default")))
