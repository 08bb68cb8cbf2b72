# SPDX-License-Identifier: Apache-2.0
"""Python objects as messages, and handles that travel to other processes."""
