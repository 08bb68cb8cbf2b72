# SPDX-License-Identifier: Apache-2.0
"""Waiting through a descriptor: the calls for asyncio, and `wait` for several channels."""
