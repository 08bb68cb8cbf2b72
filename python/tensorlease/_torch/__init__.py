# SPDX-License-Identifier: Apache-2.0
"""All that the package knows of torch's tensors. Nothing else imports torch's private names."""
