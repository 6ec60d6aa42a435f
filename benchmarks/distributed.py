"""Times the `torch.distributed` backend against Gloo, alternating them in the same processes on one host."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Annotated, Any

import crossdock.distributed  # noqa: F401
import torch
import torch.distributed as dist
import torch.multiprocessing
import typer

from benchmarks.mps import mps
from benchmarks.verdicts import Verdict, conclude

SIZES = {"8 bytes": 8, "32 KiB": 32 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
# The least speed of each case, as a multiple of Gloo's.
TARGETS = {"64 MiB send": 1, "64 MiB all_gather": 1, "64 MiB all_gather_into_tensor": 1}
HOST_TARGETS = {"8 bytes send": 1, "8 bytes all_reduce": 2}
# The most microseconds that a case may take on the GPU.
GPU_LIMITS = {f"{size} all_reduce": 100 for size in ("8 bytes", "32 KiB", "1 MiB")}

all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def round_trip(tensor: torch.Tensor, group: Any) -> None:
    """Sends a tensor from rank 0 to rank 1 and back. Gloo sends only from the host, so it needs copies."""
    rank = dist.get_rank()
    if rank > 1:
        return
    sent = tensor.cpu() if group.name() == "gloo" else tensor
    for step in (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send):
        step(sent, 1 - rank, group)
    if sent is not tensor:
        tensor.copy_(sent)


def post_and_wait(tensor: torch.Tensor, group: Any) -> None:
    work: Any = dist.all_reduce(tensor, group=group, async_op=True)
    work.wait()


def cases(nbytes: int, device: str) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yields the calls to time. A rank's input has `nbytes`, or that many for each rank if it is split."""
    ranks = dist.get_world_size()
    one = torch.rand(nbytes // 4, device=device)
    many, others = (torch.rand(ranks * len(one), device=device) for _ in range(2))
    yield "send", partial(round_trip, one)
    yield "all_gather", partial(dist.all_gather, [part.clone() for part in many.chunk(ranks)], one)
    yield "all_gather_into_tensor", partial(all_gather_single, many, one)
    yield "broadcast", partial(dist.broadcast, one, 0)
    yield "all_reduce", partial(dist.all_reduce, torch.zeros_like(one))
    yield "all_reduce, async_op", partial(post_and_wait, torch.zeros_like(one))
    yield "reduce_scatter_tensor", partial(reduce_scatter_single, one, many)
    yield "all_to_all_single", partial(dist.all_to_all_single, others, many)


def time_calls(call: Callable[..., Any], group: Any, count: int, device: str) -> float:
    """Returns the seconds that one call takes on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call(group=group)
    if device != "cpu":
        torch.cuda.synchronize()
    seconds = torch.tensor((time.perf_counter() - start) / count)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def measure(rank: int, ranks: int, store: str, device: str, repeats: int, gloo: bool, results: Any) -> None:
    """Rank 0 puts each case's microseconds into `results`: crossdock's, and then any of Gloo's."""
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    groups = [dist.new_group(backend="crossdock"), *[dist.group.WORLD] * gloo]
    found: dict[str, list[float]] = {}
    for size, nbytes in SIZES.items():
        count = max(1 if gloo else 5, min(100, (16 << 20) // nbytes))
        for name, call in cases(nbytes, device):
            samples = [
                [time_calls(call, group, count, device) for group in groups] for _ in range(repeats + 1)
            ]
            scale = 1e6 / (2 if name == "send" else 1)
            ours, *others = found[f"{size} {name}"] = [
                scale * statistics.median(times) for times in zip(*samples[1:], strict=True)
            ]
            if rank == 0:
                beside = "".join(f", Gloo {other:,.0f} µs, {other / ours:.2f} x" for other in others)
                print(f"{size} {name}: {ours:,.0f} µs{beside}", flush=True)
    dist.destroy_process_group()
    if rank == 0:
        results.put(found)


def verdicts_on(found: dict[str, list[float]], device: str) -> Iterator[Verdict]:
    for case, goal in (TARGETS | (HOST_TARGETS if device == "cpu" else {})).items():
        ours, *others = found[case]
        for gloo in others:
            target = f"{goal} x Gloo" + (", aiming for 2" if case in TARGETS else "")
            yield Verdict(case, target, f"{gloo / ours:.2f} x", gloo / ours >= goal)
    for case, limit in ({} if device == "cpu" else GPU_LIMITS).items():
        yield Verdict(case, f"{limit} µs, aiming for 30", f"{found[case][0]:.0f} µs", found[case][0] <= limit)


def run(
    device: Annotated[str, typer.Option(help="cpu or cuda")] = "cpu",
    ranks: Annotated[int, typer.Option(min=2)] = 2,
    repeats: Annotated[int, typer.Option(min=1)] = 7,
    gloo: Annotated[bool, typer.Option(help="Leave Gloo out to compare two builds quickly")] = True,
) -> None:
    """Exits 1 if a target is missed."""
    # torch gets one thread, as it does under torchrun.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CROSSDOCK_LISTEN="127.0.0.1", OMP_NUM_THREADS="1")
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with nullcontext() if device == "cpu" else mps(), tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, f"{folder}/store", device, repeats, gloo, results)
        torch.multiprocessing.spawn(measure, arguments, ranks)  # type: ignore[no-untyped-call]
    raise typer.Exit(conclude(list(verdicts_on(results.get(), device))))


if __name__ == "__main__":
    typer.run(run)
