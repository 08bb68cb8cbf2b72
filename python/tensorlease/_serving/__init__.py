# SPDX-License-Identifier: Apache-2.0
"""One loader for several trainers: `serve` and `ServedLoader`."""

# The pickles of release 0.1.0 name this module for `serve`.
from tensorlease._serving.server import serve  # noqa: F401
