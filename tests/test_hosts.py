"""Two processes on JAX's distributed runtime, over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.oracle import assert_close


def test_unequal_shares_on_two_hosts_match_one():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = {
        "stdout": subprocess.PIPE,
        "cwd": Path(__file__).parents[1],
        "env": os.environ | {"JAX_PLATFORMS": "cpu"},
    }
    processes = [
        subprocess.Popen([sys.executable, "-m", "tests.two_hosts", *map(str, (port, rank, count))], **options)
        for rank, count in ((0, 1), (0, 2), (1, 2))
    ]
    try:
        outputs = [process.communicate(timeout=180)[0].splitlines() for process in processes]
    finally:
        for process in processes:
            process.kill()
    alone, *hosts = (
        [np.array(a) for a in json.loads(next(s for s in lines if s.startswith(b"[[")))] for lines in outputs
    )
    assert_close(hosts, [alone, alone])
