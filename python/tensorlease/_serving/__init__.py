# SPDX-License-Identifier: Apache-2.0
"""One loader for several trainers: `serve` and `ServedLoader`."""
