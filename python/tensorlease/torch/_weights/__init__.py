# SPDX-License-Identifier: Apache-2.0
"""A model's state in the catalog."""
