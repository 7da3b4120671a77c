"""A real Mooncake master on loopback, and a client that holds the objects and can alter them.

Mooncake needs Debian's libibverbs1 to load.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import requests

from sglang_gdn_cache.harness.server import _free_port

HOST = "127.0.0.1"


@contextlib.contextmanager
def running(program, port, *flags):
    """One of Mooncake's programs, once it listens on `port`."""
    with subprocess.Popen([Path(sys.executable).with_name(program), *flags]) as process:
        try:
            deadline = time.monotonic() + 60
            while True:
                with contextlib.suppress(OSError), socket.create_connection((HOST, port)):
                    break
                assert process.poll() is None and time.monotonic() < deadline, f"no {program}"
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def open_cluster():
    from mooncake.store import MooncakeDistributedStore

    port, admin = _free_port(), _free_port()
    flags = f"--rpc_address={HOST}", f"--rpc_port={port}", "--rpc_thread_num=2"
    flags += f"--metrics_host={HOST}", f"--metrics_port={admin}"
    with (
        mock.patch.dict(os.environ, MC_TCP_BIND_ADDRESS=HOST),
        running("mooncake_master", port, *flags),
        contextlib.closing(MooncakeDistributedStore()) as store,
    ):
        master = f"{HOST}:{port}"
        assert store.setup(HOST, "P2PHANDSHAKE", 1 << 29, 1 << 26, "tcp", "", master) == 0
        yield Cluster(store, master, f"http://{HOST}:{admin}")


class Cluster:
    def __init__(self, store, master, admin):
        self.store, self.master, self._admin = store, master, admin

    def config(self, **more):
        """For a server that lends no memory, so that objects cross TCP and outlive it."""
        place = {"master_server_address": self.master, "local_hostname": HOST}
        return json.dumps(place | {"protocol": "tcp", "global_segment_size": 0} | more)

    def list_keys(self, ending=""):
        keys = requests.get(f"{self._admin}/get_all_keys", timeout=60).text.splitlines()
        return [key for key in keys if key.endswith(ending) and "warmup" not in key]

    def alter(self, ending, change):
        keys = self.list_keys(ending)
        assert keys
        for key in keys:
            changed = change(self.store.get(key))
            assert self.store.remove(key, force=True) == self.store.put(key, changed) == 0
