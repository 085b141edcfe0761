"""Connects to Ray: a cluster by its address, or a private one on this machine."""

import logging
import os
import subprocess
import sys
import threading
from typing import Any
from unittest import mock

from sglang_repro.runtime.parallel import reaper

OBJECT_STORE_BYTES = 2**28
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, on any system: Ray takes loopback as its address, and looks for no public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ValueError("this needs Ray, which the `ray` extra installs: pip install '.[ray]'") from error
    return ray


def connect(address: str | None, cpus: int | None = None) -> bool:
    """Returns whether this call connected. A process has one connection, so an existing one is kept."""
    ray = import_ray()
    if ray.is_initialized():
        return False
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address is not None:
        is_loopback = address.rpartition(":")[0] in ("127.0.0.1", "localhost", "[::1]")
        with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", not is_loopback):
            try:
                ray.init(address, **quiet)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise ValueError(f"cannot reach Ray at {address}: {error}") from error
        return True
    with (
        mock.patch.dict(os.environ, PRIVATE),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # That process asks the clouds' metadata addresses where it runs, even with statistics and the
        # dashboard off, and no setting stops it. If Ray renames the method, this raises and nothing starts.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local", num_cpus=cpus, include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES, **quiet
        )
    (raylet,) = ray._private.worker._global_node.all_processes["raylet"]
    command = [sys.executable, "-P", reaper.__file__, str(raylet.process.pid)]
    watcher = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    assert watcher.stdout is not None
    watcher.stdout.readline()  # It has seen the agents.
    threading.Thread(target=watcher.communicate, name="reaper", daemon=True).start()
    return True
