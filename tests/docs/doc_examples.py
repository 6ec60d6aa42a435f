"""Runs the docs' Python blocks. Most are fragments, so each page has a preamble that defines what they use.

A preamble returns names for one block. Under BEFORE it may map a piece of a statement to a function,
which is given the block's names just before that statement runs: it plays the other process.
"""

import ast
import asyncio
import contextlib
import io
import os
import secrets
import tempfile
from pathlib import Path
from unittest import mock

import crossdock
import numpy as np
import torch
import torch.distributed as dist
from crossdock import directory

BEFORE = "before each statement"
# The address that the docs use for this host.
HOST = "10.0.0.5"


def leave_process_group():
    if dist.is_initialized():
        dist.destroy_process_group()


def directory_page(stack):
    Path("cluster.key").write_text(directory.new_key())
    return {}


def ray_page(stack):
    import ray

    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_TOKEN=secrets.token_hex())
    ray.init(
        "local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=os.getcwd()
    )
    stack.callback(ray.shutdown)
    return {}


PREAMBLES = {
    "directory.md": directory_page,
    "ray.md": ray_page,
}


def run_block(page, block):
    """Runs the code in a folder of its own and with no GPU, and returns the lines that it printed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        # The code runs as torchrun would run a job of one rank.
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        stack.callback(leave_process_group)
        printed = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        names = {"__name__": "__main__", BEFORE: {}}
        names |= {"asyncio": asyncio, "crossdock": crossdock, "np": np, "torch": torch}
        names |= PREAMBLES[page](stack) if page in PREAMBLES else {}
        for statement in ast.parse(block.replace('"cuda:0"', '"cpu"')).body:
            for piece, prepare in names[BEFORE].items():
                if piece in ast.unparse(statement):
                    prepare(names)
            code = compile(ast.Module([statement], []), page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if coroutine := eval(code, names):
                asyncio.run(coroutine)
        for made in names.values():
            if type(made).__module__.startswith("crossdock") and hasattr(made, "close"):
                stack.callback(made.close)
    return printed.getvalue().splitlines()
