# SPDX-License-Identifier: Apache-2.0
"""The data loader, which is built on torch's own iterator and worker loop."""

# A loader that release 0.1.0 pickled names its class in this module.
from tensorlease.torch._loader.loader import DataLoader as DataLoader
