# SPDX-License-Identifier: Apache-2.0
"""`Checkpointer`, which keeps a trainer's state in a domain and has it written to a folder."""
