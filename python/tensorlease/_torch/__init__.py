# SPDX-License-Identifier: Apache-2.0
"""The support for torch's tensors that the public packages share.

`compat`, `patches` and `registration` can be imported without torch. The other modules import it.
"""
