"""Times expert parallelism at DeepSeek-V3's shape, with four ranks on one GPU. Prints a line of JSON a case.

`benchmarks.experts` runs this program with each build that it compares, so it uses only documented calls.
Each argument is a case: a key of TOKENS, a colon, and one of "node", "deep_ep", "gpu" and "host".
"""

import inspect
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from crossdock import deep_ep
from crossdock.ep import ExpertGroup, Routed

Result = TypeVar("Result")

RANKS, HIDDEN, EXPERTS, TOP_K = 4, 7168, 256, 8
TOKENS = {"token": 1, "decode": 128, "prefill": 4096}
# DeepEP's figures were taken with these caps.
DECODE_SMS, PREFILL_SMS = 32, 24


def microseconds(step: Callable[[], object], rounds: int, graph: bool) -> float:
    """The slowest rank's median for one step."""

    def steps() -> None:
        for _ in range(rounds):
            step()

    run = steps
    if graph:
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            steps()
        run = captured.replay
    times = []
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        dist.barrier()
        run()  # This lines the ranks up on the GPU, which a barrier on the host cannot.
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / rounds)
    slowest = torch.tensor(statistics.median(times[2:]))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return round(float(slowest), 1)


def settled(result: Result) -> Result:
    """Waits for the device. Other CUDA calls could hold up the copies that stand in for a NIC."""
    torch.cuda.synchronize()
    return result


def batch(tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    torch.manual_seed(dist.get_rank())
    weights, experts = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
    return torch.randn(tokens, HIDDEN, device="cuda").bfloat16(), experts, weights


def require_close(sums: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if not ((sums - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all():
        raise RuntimeError("a token's sum is wrong")


def results_of(routed: Routed) -> torch.Tensor:
    """Every expert returns its input."""
    if routed.scales is not None:
        return (routed.tokens.float() * routed.scales.repeat_interleave(128, 1)).bfloat16()
    assert routed.topk_weights is not None
    return (routed.tokens * routed.topk_weights.sum(1, True)).bfloat16()


def traffic_of(group: ExpertGroup, step: Callable[[], object]) -> dict[str, Any]:
    """What this rank sends to other nodes in one step. Writes between GPUs are no endpoint's transfers."""

    def counts() -> list[int]:
        torch.cuda.synchronize()
        dist.barrier()
        stats = group.stats()
        transfers = stats["endpoint"]["transfers"]["started"] - stats["heartbeats"]
        return [stats["proxy_commands"], stats["proxy_bytes"], transfers]

    before = counts()
    step()
    sent = (after - earlier for after, earlier in zip(counts(), before, strict=True))
    return dict(zip(("messages", "bytes", "transfers"), sent, strict=True), relay=group.stats()["relay"])


def bus_microseconds(nbytes: int) -> float:
    """How long the copy engines take to move that many bytes of each rank over the bus, both ways at once."""
    on_gpu = torch.empty((2, nbytes), dtype=torch.uint8, device="cuda")
    on_host = torch.empty((2, nbytes), dtype=torch.uint8, pin_memory=True)
    inward = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def both_ways() -> None:
        inward.wait_stream(torch.cuda.current_stream())
        on_host[0].copy_(on_gpu[0], non_blocking=True)
        with torch.cuda.stream(inward):
            on_gpu[1].copy_(on_host[1], non_blocking=True)
        torch.cuda.current_stream().wait_stream(inward)

    return microseconds(both_ways, 5, False)


def time_group(phase: str, place: str) -> dict[str, Any]:
    decodes = phase != "prefill"
    x, experts, weights = batch(TOKENS[phase])
    options: dict[str, Any] = {"fp8": decodes, "expand": decodes, "listen": "127.0.0.1"}
    options["max_sms"] = DECODE_SMS if decodes else PREFILL_SMS
    options["node"] = 0 if place == "node" else 2 * dist.get_rank() // RANKS
    has_gpu_relay = "relay" in inspect.signature(ExpertGroup).parameters
    if place != "node" and has_gpu_relay:
        options["relay"] = place
    with ExpertGroup(None, EXPERTS, HIDDEN, TOP_K, len(x), **options) as group:

        def dispatch() -> Routed:
            return group.dispatch(x, experts, weights, exact=not decodes)

        def check() -> None:
            x.normal_()  # Rows that are left from an earlier step are then wrong.
            fresh = settled(dispatch())
            require_close(
                settled(group.combine(results_of(fresh), fresh)),
                x * weights.sum(1, True),
                0.04 if decodes else 0.01,
            )
            group.check()

        check()
        routed = settled(dispatch())
        results = results_of(routed)

        def combine(received: Routed = routed) -> torch.Tensor:
            return group.combine(results if decodes else torch.empty_like(results), received)

        steps: dict[str, Callable[[], object]] = {
            "dispatch": dispatch,
            "combine": combine,
            "round_trip": lambda: combine(dispatch()),
        }
        rounds = 2 if place == "host" and not decodes else 30 if decodes else 5
        figures: dict[str, Any] = {name: microseconds(step, rounds, decodes) for name, step in steps.items()}
        if place != "node" and has_gpu_relay:
            figures |= traffic_of(group, steps["round_trip"])
        if place == "host" and has_gpu_relay:
            figures["bus"] = bus_microseconds(figures["bytes"])
        check()
        return figures | {"buffer_MiB": group.stats()["buffer_bytes"] >> 20}


def time_low_latency() -> dict[str, Any]:
    x, experts, weights = batch(tokens := TOKENS["decode"])
    buffer = deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True, explicitly_destroy=True)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, experts, tokens, EXPERTS, use_fp8=False)
    require_close(
        buffer.low_latency_combine(rows, experts, weights, handle)[0], x * weights.sum(1, True), 0.01
    )

    def dispatch() -> Any:
        return buffer.low_latency_dispatch(x, experts, tokens, EXPERTS, use_fp8=True)[2]

    steps = {
        "dispatch": dispatch,
        "round_trip": lambda: buffer.low_latency_combine(rows, experts, weights, dispatch()),
    }
    figures = {name: microseconds(step, 30, True) for name, step in steps.items()}
    buffer.destroy()
    return figures


def time_normal() -> dict[str, Any]:
    x, experts, weights = batch(TOKENS["prefill"])
    deep_ep.Buffer.set_num_sms(PREFILL_SMS)
    buffer = deep_ep.Buffer(dist.group.WORLD, explicitly_destroy=True)

    def dispatch() -> tuple[Any, Any]:
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(experts, EXPERTS)
        layout: dict[str, Any] = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert}
        return in_rank, buffer.dispatch(
            x, is_token_in_rank=in_rank, topk_idx=experts, topk_weights=weights, **layout
        )

    in_rank, (rows, _, _, _, handle, _) = dispatch()
    steps = {"dispatch": dispatch, "combine": lambda: buffer.combine(torch.empty_like(rows), handle)}
    figures = {name: microseconds(step, 5, False) for name, step in steps.items()}
    require_close(buffer.combine(rows.clone(), handle)[0], x.float() * in_rank.sum(1, True), 0.01)
    buffer.destroy()
    return figures


def time_case(phase: str, place: str) -> dict[str, Any]:
    if place != "deep_ep":
        return time_group(phase, place)
    return time_normal() if phase == "prefill" else time_low_latency()


def run_rank(rank: int, store: str, cases: list[str]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    for case in cases:
        figures = time_case(*case.split(":"))
        if rank == 0:
            print(json.dumps({"case": case, "device": torch.cuda.get_device_name()} | figures), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    # Streams that share a hardware queue wait for each other, and a proxy's must not wait for its rank's.
    # MPS gives a process fewer queues by default, and has too few to give four processes 32 each.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "16"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (f"{folder}/store", sys.argv[1:]), RANKS)  # type: ignore[no-untyped-call]
