"""Runs whole programs on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CROSSDOCK_LISTEN": "127.0.0.1"}


def run(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", *arguments], capture_output=True, text=True, env=os.environ | ON_LOOPBACK
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def torchrun(example, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return run(
        "torch.distributed.run", *options, Path(__file__).parents[2] / "examples" / example, *arguments
    )
