# SPDX-License-Identifier: Apache-2.0
"""Runs a Ray cluster that reaches no other host."""

import contextlib
import logging
import os
import secrets
import sys
import tempfile
from pathlib import Path
from unittest import mock

# A process keeps using the first token that it read, so all its clusters need the same token.
_SETTINGS = {
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too, this setting restricts Ray to loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def may_run():
    """Returns whether loopback is the only network. If not, prints that Ray is left out."""
    with open("/proc/net/route") as routes:
        is_offline = len(routes.readlines()) <= 1
    if not is_offline:
        print("bench: leaving Ray out, as there is no network namespace for it", file=sys.stderr)
    return is_offline


def join(address, **options):
    """Makes this process a driver of the cluster at `address`, and returns the `ray` module."""
    os.environ.update(_SETTINGS)
    import ray

    ray.init(
        address,
        logging_level=logging.ERROR,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        **options,
    )
    return ray


@contextlib.contextmanager
def cluster():
    """Runs Ray for the length of the block, on loopback and without usage reports."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, HOME=home):
        # Even with reporting off, Ray queries the metadata services of three clouds if this file is
        # missing, and Google's service if Ray finds TPUs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        ray = join(
            "local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=1 << 30,
            include_dashboard=False,
        )
        try:
            yield ray
        finally:
            ray.shutdown()
