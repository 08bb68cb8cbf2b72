# SPDX-License-Identifier: Apache-2.0
"""Where checkpoints are kept, and the process that writes them. Nothing here imports torch."""
