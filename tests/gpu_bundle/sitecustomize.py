# SPDX-License-Identifier: Apache-2.0
"""Makes each Python process of a step print its tracebacks on SIGURG, which others ignore."""

import faulthandler
import signal

faulthandler.register(signal.SIGURG, file=2)
