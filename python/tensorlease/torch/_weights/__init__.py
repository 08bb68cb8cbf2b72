# SPDX-License-Identifier: Apache-2.0
"""Publishing a model's state in the catalog, and loading it from there."""
