# SPDX-License-Identifier: Apache-2.0
"""The functions that the handles which release 0.1.0 pickled call when they are loaded."""

from tensorlease._native import Domain
from tensorlease._serialization.handles import _find_channel, _join_domain  # noqa: F401

_find, _open_catalog, _open_scope = _find_channel, Domain.catalog, Domain.scope
