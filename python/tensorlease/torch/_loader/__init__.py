# SPDX-License-Identifier: Apache-2.0
"""The data loader, on torch's own iterator and worker loop."""
