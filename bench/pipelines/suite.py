# SPDX-License-Identifier: Apache-2.0
"""Measures one producer with many consumers. docs/reference/benchmarks.md describes the cases."""

import checkpoint_kills
import checkpoint_pause
import publishing
import relay
import rows
import sweep
import topics
import waiting
import weights

CASES = {**topics.CASES, **weights.CASES, **publishing.CASES, **sweep.CASES, **relay.CASES}
CASES |= waiting.CASES
CASES |= checkpoint_pause.CASES | checkpoint_kills.CASES

if __name__ == "__main__":
    rows.main(CASES)
