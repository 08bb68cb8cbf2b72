# SPDX-License-Identifier: Apache-2.0
"""`CachedDataset`, which keeps a dataset's samples in a shared cache."""
