"""What `crossdock bench ep` measures, on each rank."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from crossdock.ep import ExpertGroup, Routed


@dataclass(frozen=True)
class Setup:
    device: str
    hidden: int
    experts: int
    top_k: int
    decode_tokens: int
    prefill_tokens: int
    transports: list[str] | None
    listen: str | None


@dataclass(frozen=True)
class Figure:
    """Times are the slowest rank's medians. Bytes are of rows, for the mean rank."""

    phase: str
    tokens: int
    what: str
    seconds: float
    between_ranks_bytes: int
    floor_seconds: float  # to move each row once, at the rate of a large copy that all ranks make at once
    one_way_trips: int
    buffer_bytes: int
    gloo_seconds: float | None = None


def timed(step: Callable[[], object], device: torch.device, inner: int = 1) -> float:
    """The slowest rank's median seconds, for each of the `inner` rounds in a step."""

    def once() -> float:
        if device.type != "cuda":
            began = time.perf_counter()
            step()
            return time.perf_counter() - began
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        step()  # lines the ranks up on the GPU
        start.record()
        step()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    times = []
    for _ in range(12):
        dist.barrier()
        times.append(once() / inner)
    slowest = torch.tensor(statistics.median(times[2:]), dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def repeated(step: Callable[[], object], count: int) -> Callable[[], None]:
    def steps() -> None:
        for _ in range(count):
            step()

    return steps


class _Case:
    def __init__(self, setup: Setup, device: torch.device, phase: str, tokens: int, **options: Any) -> None:
        self.phase, self.device, self.expands = phase, device, options.get("expand", True)
        self.group = ExpertGroup(
            None,
            setup.experts,
            setup.hidden,
            setup.top_k,
            tokens,
            device=device,
            transports=setup.transports,
            listen=setup.listen,
            **options,
        )
        self.x = torch.randn(tokens, setup.hidden, device=device).bfloat16()
        self.weights, self.experts = torch.rand(tokens, setup.experts, device=device).topk(setup.top_k)
        ranks = torch.arange(self.group.num_ranks, device=device)
        self.reached = (self.experts[..., None] // self.group.num_local_experts == ranks).any(1)
        self.one_node = max(self.group.stats()["nodes"]) == 0
        source, target = (torch.ones(1 << 27, dtype=torch.uint8, device=device) for _ in range(2))
        self.seconds_a_byte = timed(repeated(lambda: target.copy_(source), 4), device, 4) / (
            2 * source.nbytes
        )

    def dispatch(self, exact: bool = True) -> Routed:
        return self.group.dispatch(self.x, self.experts, self.weights, exact=exact)

    def verify(self, output: torch.Tensor, factors: torch.Tensor, tolerance: float) -> None:
        self.group.check()
        expected = self.x.float() * factors.sum(1, keepdim=True)
        if not (output.float() - expected).norm() <= tolerance * expected.norm():
            raise RuntimeError(f"the sums of the {self.phase} case are wrong")

    def figure(self, what: str, seconds: float, row_bytes: list[int], trips: int, **more: Any) -> Figure:
        """`row_bytes` has an item for each dispatch or combine that was timed."""
        group, expands = self.group, self.expands
        crossings = self.reached.sum() - self.reached[:, group.rank].sum()
        totals = torch.tensor([int(crossings), self.experts.numel() if expands else int(self.reached.sum())])
        dist.all_reduce(totals)
        between, rows = (int(total) * sum(row_bytes) // group.num_ranks for total in totals)
        least = rows + len(row_bytes) * self.x.nbytes
        sizes = (between, least * self.seconds_a_byte, trips, group.stats()["buffer_bytes"])
        return Figure(self.phase, len(self.x), what, seconds, *sizes, **more)


def _decode(setup: Setup, device: torch.device) -> Iterator[Figure]:
    case, rounds = _Case(setup, device, "decode", setup.decode_tokens, fp8=True, max_sms=32), 50
    with case.group as group:
        routed = case.dispatch(exact=False)
        assert routed.scales is not None
        results = (
            routed.tokens.float() * routed.scales.repeat_interleave(128, 1)[:, : setup.hidden]
        ).bfloat16()
        case.verify(group.combine(results, routed), case.weights, 0.05)
        fp8, bf16 = setup.hidden + routed.scales[0].nbytes, 2 * setup.hidden

        def in_graph(step: Callable[[], object]) -> float:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                repeated(step, rounds)()
            seconds = timed(graph.replay, device, rounds)
            group.check()
            return seconds

        yield case.figure("FP8 dispatch", in_graph(lambda: case.dispatch(exact=False)), [fp8], 1)
        both = in_graph(lambda: group.combine(results, case.dispatch(exact=False)))
        yield case.figure("FP8 dispatch and BF16 combine", both, [fp8, bf16], 2)


def _prefill(setup: Setup, device: torch.device) -> Iterator[Figure]:
    case = _Case(setup, device, "prefill", setup.prefill_tokens, expand=False, max_sms=24)
    row, direct_trips = [2 * setup.hidden], 2 if case.one_node else 1
    with case.group as group:
        yield case.figure("dispatch", timed(repeated(case.dispatch, 5), device, 5), row, direct_trips)
        routed = case.dispatch()
        for what, results, trips in (
            ("combine from routed.output", routed.output.copy_(routed.tokens), direct_trips),
            ("combine from another tensor", routed.tokens.clone(), 1),
        ):
            case.verify(group.combine(results, routed), case.reached, 0.01)
            seconds = timed(repeated(lambda: group.combine(results, routed), 5), device, 5)  # noqa: B023
            yield case.figure(what, seconds, row, trips)
        group.check()


def _with_gloo(case: _Case) -> torch.Tensor:
    """Sort, exchange, exchange back and unsort. It is spared ordering the rows by expert."""
    (tokens, top_k), group = case.experts.shape, case.group
    order = case.experts.flatten().argsort()
    sent = torch.bincount(case.experts.flatten() // group.num_local_experts, minlength=group.num_ranks)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    outgoing, rows = (
        case.x.index_select(0, order // top_k),
        case.x.new_empty(int(received.sum()), group.hidden),
    )
    dist.all_to_all_single(rows, outgoing, received.tolist(), sent.tolist())
    dist.all_to_all_single(outgoing, rows, sent.tolist(), received.tolist())
    unsorted = outgoing.index_select(0, order.argsort()).view(tokens, top_k, -1)
    return torch.bmm(case.weights.bfloat16()[:, None], unsorted)[:, 0]


def _on_host(setup: Setup, device: torch.device, phase: str, tokens: int) -> Figure:
    case = _Case(setup, device, phase, tokens)

    def round_trip() -> torch.Tensor:
        routed = case.dispatch()
        return case.group.combine(routed.tokens, routed)

    with case.group:
        for output in (round_trip(), _with_gloo(case)):
            case.verify(output, case.weights, 0.01)
        seconds, gloo = timed(round_trip, device), timed(lambda: _with_gloo(case), device)
        return case.figure(
            "dispatch and combine",
            seconds,
            [2 * setup.hidden] * 2,
            3 if case.one_node else 2,
            gloo_seconds=gloo,
        )


def _proxy_commands_a_second(setup: Setup, device: torch.device) -> float:
    """With each rank on a node of its own, and rows so short that only the commands count."""
    ranks, rounds = dist.get_world_size(), 100
    with ExpertGroup(
        None,
        ranks,
        8,
        1,
        1,
        device=device,
        node=dist.get_rank(),
        transports=setup.transports,
        listen=setup.listen,
    ) as group:
        ones = torch.ones(1, 8, dtype=torch.bfloat16, device=device)
        inputs = ones, torch.tensor([[(group.rank + 1) % ranks]], device=device), ones[:, :1].float()
        seconds = timed(repeated(lambda: group.dispatch(*inputs, exact=False), rounds), device, rounds)
        group.check()
        return (ranks - 1) / seconds


def measure(setup: Setup, local_rank: int) -> dict[str, Any]:
    """Collective, in the default process group."""
    device = torch.device(setup.device)
    torch.manual_seed(dist.get_rank())
    if device.type == "cuda":
        device = torch.device(
            "cuda", local_rank % torch.cuda.device_count() if device.index is None else device.index
        )
        torch.cuda.set_device(device)
        figures = [*_decode(setup, device), *_prefill(setup, device)]
    else:
        figures = [
            _on_host(setup, device, "decode", setup.decode_tokens),
            _on_host(setup, device, "prefill", setup.prefill_tokens),
        ]
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "ranks": dist.get_world_size(),
        "results": [vars(figure) for figure in figures],
        "proxy_commands_per_second": _proxy_commands_a_second(setup, device),
    }
