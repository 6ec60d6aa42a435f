"""Runs a page's Python blocks as one program. The tests call this module in a helper process."""

import contextlib
import io
import os
import secrets
import tempfile
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from crossdock import directory

# The address that the docs use for this host.
HOST = "10.0.0.5"
# What torchrun gives a job of one rank.
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def write_cluster_key(stack):
    Path("cluster.key").write_text(directory.new_key())


def start_ray(stack):
    import ray

    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_TOKEN=secrets.token_hex())
    ray.init(
        "local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=os.getcwd()
    )
    stack.callback(ray.shutdown)


# What a page expects its reader to have done before running the code.
SET_UP = {"directory.md": write_cluster_key, "ray.md": start_ray}


def close_what_is_left(names):
    """Leaves the process clean for the next page. What was made last is closed first."""
    for made in reversed(names.values()):
        if type(made).__module__.startswith("crossdock") and hasattr(made, "close"):
            made.close()
    if dist.is_initialized():
        dist.destroy_process_group()


def run_program(page, program):
    """Runs the program in a folder of its own, and returns the lines that it printed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, TORCHRUN))
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        if page in SET_UP:
            SET_UP[page](stack)
        names = {"__name__": "__main__"}
        stack.callback(close_what_is_left, names)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(program, page, "exec"), names)
    return printed.getvalue().splitlines()
