"""Times a step that every rank of `crossdock bench ep` takes together."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

WARM_UP_STEPS = 2
TIMED_STEPS = 10


def timed(step: Callable[[], object], device: torch.device, rounds: int = 1) -> float:
    """Returns the slowest rank's median seconds for one round, where a `step` makes `rounds` of them."""

    def once() -> float:
        if device.type != "cuda":
            began = time.perf_counter()
            step()
            return time.perf_counter() - began
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        step()  # An untimed step synchronizes the ranks on the GPU, which a host barrier cannot.
        start.record()
        step()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    times = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        dist.barrier()
        times.append(once() / rounds)
    slowest = torch.tensor(statistics.median(times[WARM_UP_STEPS:]), dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def repeated(step: Callable[[], object], count: int) -> Callable[[], None]:
    def steps() -> None:
        for _ in range(count):
            step()

    return steps
