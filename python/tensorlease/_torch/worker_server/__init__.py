# SPDX-License-Identifier: Apache-2.0
"""The worker server, a process that imports torch once and then forks a loader's workers.

The program's own start method, spawn or forkserver, starts the server, which therefore inherits
what a worker would. The server never runs the program's code. A worker does that after the fork,
through the standard library's own start-up. `torch/_loader/warm_start.py` is the client.

No module of this package imports torch when it is imported.
"""
