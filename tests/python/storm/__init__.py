# SPDX-License-Identifier: Apache-2.0
"""The storm is a seeded stress test that signals processes which use the Python package.

`scripts/storm` runs it. A scene is a few actors, each of which is a process that uses one feature
in a loop. The supervisor signals them at random moments, and the ledger records what they sent,
received and found wrong.
"""
