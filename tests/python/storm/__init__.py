# SPDX-License-Identifier: Apache-2.0
"""A seeded storm of signals over the Python package. `scripts/storm` runs it.

A scene is a few actors, each of which is a process that uses one feature in a loop. The supervisor
signals them at random moments, and the ledger records what they sent, received and found wrong.
"""
