# SPDX-License-Identifier: Apache-2.0
"""The support for torch's tensors that the public packages share.

`captures`, `cuda`, `reducers` and `storages` import torch and patch it, and `tensors` only imports
it. The other modules do neither when they are imported.
"""
