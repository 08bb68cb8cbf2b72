# SPDX-License-Identifier: Apache-2.0
"""Measures one producer with many consumers. docs/reference/benchmarks.md describes the cases."""

import checkpoint_kills
import checkpoint_pause
import publishing
import relay
import rows
import sweep
import tasks
import topics
import waiting
import weights

MODULES = [topics, weights, publishing, sweep, relay]
MODULES += [checkpoint_pause, checkpoint_kills, tasks, waiting]
CASES = {name: case for module in MODULES for name, case in module.CASES.items()}

if __name__ == "__main__":
    rows.main(CASES)
