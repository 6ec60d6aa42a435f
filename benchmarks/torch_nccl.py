"""Times torch's NCCL send of one contiguous tensor, which is the most that the nccl transport can reach."""

import os
import tempfile
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from benchmarks.engines import use_nccl_on_one_gpu
from benchmarks.pair import child, receive_from
from benchmarks.workload import LARGE, OPS, SMALL, Results, median_seconds

NAME = "torch: contiguous NCCL send"
ROUNDS = 15


def _rank(pipe: Connection, rank: int, store: str) -> None:
    use_nccl_on_one_gpu()
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    results: Results = {}
    for case in (SMALL, LARGE):
        tensor = torch.zeros(case.nbytes, dtype=torch.uint8, device="cuda")

        def step(_: int, tensor: torch.Tensor = tensor) -> None:
            (dist.recv if rank else dist.send)(tensor, 1 - rank)
            torch.cuda.synchronize()

        seconds = median_seconds(step, ROUNDS, budget=float("inf"))
        results |= {(NAME, op, case.name): seconds for op in OPS}
    pipe.send(results)
    pipe.recv()


def measure() -> Results:
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "store")
        with child(_rank, 0, store) as sender, child(_rank, 1, store):
            results: Results = receive_from(sender)
            return results
