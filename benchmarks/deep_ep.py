"""Times `crossdock.deep_ep` at DeepSeek-V3's shape, with four ranks on one GPU, against DeepEP's figures."""

import os
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from crossdock.cli.bench.ep_timing import repeated, timed
from crossdock.deep_ep import Buffer

from benchmarks.experts import against_deep_ep
from benchmarks.mps import mps
from benchmarks.verdicts import Verdict, conclude

RANKS, HIDDEN, TOP_K, EXPERTS = 4, 7168, 8, 256
cuda: Any = torch.cuda


def seconds(step: Callable[[], object], rounds: int) -> float:
    cuda.synchronize()
    return timed(step, torch.device("cuda"), rounds)


def batch(tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    weights, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
    return torch.randn(tokens, HIDDEN, device="cuda").bfloat16(), ids, weights


def decode(buffer: Buffer) -> dict[str, float]:
    x, ids, weights = batch(128)
    results, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 128, EXPERTS, use_fp8=False)
    summed = buffer.low_latency_combine(results, ids, weights, handle)[0]
    torch.testing.assert_close(summed, (x * weights.sum(1, True)).bfloat16())
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        for _ in range(50):
            buffer.low_latency_combine(
                results, ids, weights, buffer.low_latency_dispatch(x, ids, 128, EXPERTS)[2]
            )
    return {"FP8 dispatch and BF16 combine": seconds(graph.replay, 50)}


def prefill(buffer: Buffer) -> dict[str, float]:
    x, ids, weights = batch(4096)
    Buffer.set_num_sms(24)

    def dispatch() -> tuple[Any, ...]:
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
        return buffer.dispatch(x, None, per_rank, per_node, in_rank, per_expert, ids, weights)

    def mean_of_five(step: Callable[[], object]) -> float:
        return seconds(repeated(step, 5), 5)

    results, _, _, _, handle, _ = dispatch()
    results = results.clone()  # A real expert's output is a new tensor too.
    torch.testing.assert_close(buffer.combine(results, handle)[0], x * handle[4].sum(1, True))
    return {
        "dispatch": mean_of_five(dispatch),
        "combine from another tensor": mean_of_five(lambda: buffer.combine(results, handle)),
    }


def rank_main(rank: int, store: str, reports: "SimpleQueue[Any]") -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CROSSDOCK_LISTEN="127.0.0.1")
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    buffer = Buffer(dist.group.WORLD, low_latency_mode=True)
    figures = decode(buffer) | prefill(buffer)
    if rank == 0:
        reports.put((cuda.get_device_name(), figures))
    buffer.destroy()


def judge(device: str, figures: dict[str, float]) -> Iterator[Verdict]:
    for what, taken in figures.items():
        print(f"{device}: {what}: {taken * 1e6:.1f} µs")
        yield from against_deep_ep(what, device, what, taken)


if __name__ == "__main__":
    processes: Any = torch.multiprocessing
    found = processes.get_context("spawn").SimpleQueue()
    with mps(), tempfile.TemporaryDirectory() as folder:
        processes.spawn(rank_main, (f"{folder}/store", found), RANKS)
    raise SystemExit(conclude(list(judge(*found.get()))))
