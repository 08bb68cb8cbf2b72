# SPDX-License-Identifier: Apache-2.0
"""The pickles of release 0.1.0 name this module for `ServedLoader`."""

from tensorlease._serving.client import ServedLoader  # noqa: F401
