# SPDX-License-Identifier: Apache-2.0
"""Measures the shared cache. docs/reference/benchmarks.md describes the cases."""

import epochs
import hit_rate
import hits
import kills
import many_keys
import ranks
import rows

CASES = {
    **hits.CASES,
    **many_keys.CASES,
    **epochs.CASES,
    **ranks.CASES,
    **hit_rate.CASES,
    **kills.CASES,
}

if __name__ == "__main__":
    rows.main(CASES)
