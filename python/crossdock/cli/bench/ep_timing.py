"""Times dispatch and combine on one rank of `crossdock bench ep`. Every rank makes the same calls."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from crossdock.ep import ExpertGroup, Routed

WARM_UP_STEPS = 2
TIMED_STEPS = 10


@dataclass(frozen=True)
class Config:
    device: str
    hidden: int
    experts: int
    top_k: int
    decode_tokens: int
    prefill_tokens: int
    transports: list[str] | None
    listen: str | None
    ranks_per_node: int | None

    def node_of(self, rank: int) -> int | None:
        return None if self.ranks_per_node is None else rank // self.ranks_per_node


@dataclass(frozen=True)
class Measurement:
    """One row of the report. The fields are the keys of the JSON.

    Each time is the median of the slowest rank. Bytes and messages are means over the ranks.
    """

    phase: str
    tokens: int
    nodes: int
    what: str
    seconds: float
    between_ranks_bytes: int
    # The time to move each token's row once, at the rate of a large copy that all ranks make together.
    floor_seconds: float
    # These two are counted by the proxies, so the bytes include each message's header and routing.
    between_nodes_bytes: int
    between_nodes_messages: float
    one_way_trips: int
    buffer_bytes: int
    gloo_seconds: float | None = None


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


class _Case:
    """An expert group, and a batch of random tokens with random routing."""

    def __init__(self, config: Config, device: torch.device, phase: str, tokens: int, **options: Any) -> None:
        self.phase, self.device, self.expands = phase, device, options.get("expand", True)
        self.group = ExpertGroup(
            None,
            config.experts,
            config.hidden,
            config.top_k,
            tokens,
            device=device,
            node=config.node_of(dist.get_rank()),
            transports=config.transports,
            listen=config.listen,
            **options,
        )
        self.x = torch.randn(tokens, config.hidden, device=device).bfloat16()
        self.weights, self.experts = torch.rand(tokens, config.experts, device=device).topk(config.top_k)
        ranks = torch.arange(self.group.num_ranks, device=device)
        self.reaches_rank = (self.experts[..., None] // self.group.num_local_experts == ranks).any(1)
        self.nodes: list[int] = self.group.stats()["nodes"]
        self.one_node = max(self.nodes) == 0
        # Between nodes of several ranks, each row passes through a gateway.
        self.trips = 2 if 0 < max(self.nodes) < len(self.nodes) - 1 else 1
        source, target = (torch.ones(1 << 27, dtype=torch.uint8, device=device) for _ in range(2))
        # A copy reads each byte and writes it, so the memory moves twice its size.
        self.seconds_per_byte = timed(repeated(lambda: target.copy_(source), 4), device, 4) / (
            2 * source.nbytes
        )

    def dispatch(self, exact: bool = True) -> Routed:
        return self.group.dispatch(self.x, self.experts, self.weights, exact=exact)

    def verify(self, output: torch.Tensor, factors: torch.Tensor, tolerance: float) -> None:
        """The experts return their input, so each output row is its token times the sum of `factors`."""
        self.group.check()
        expected = self.x.float() * factors.sum(1, keepdim=True)
        if not (output.float() - expected).norm() <= tolerance * expected.norm():
            raise RuntimeError(f"the sums of the {self.phase} case are wrong")

    def traffic_of(self, step: Callable[[], object]) -> tuple[int, float]:
        """Runs the step once, and returns the bytes and the messages that a rank sends to other nodes."""

        def sent_by_all() -> torch.Tensor:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            dist.barrier()  # Every message has been received by now, and so has been counted.
            stats = self.group.stats()
            sent = torch.tensor([stats["proxy_bytes"], stats["proxy_commands"]])
            dist.all_reduce(sent)
            return sent

        before = sent_by_all()
        step()
        nbytes, messages = (sent_by_all() - before).tolist()
        return nbytes // self.group.num_ranks, messages / self.group.num_ranks

    def measurement(
        self,
        what: str,
        step: Callable[[], object],
        seconds: float,
        row_bytes: list[int],
        trips: int,
        **more: Any,
    ) -> Measurement:
        """`row_bytes` has the size of one token's row, for each dispatch or combine in the step."""
        group, expands = self.group, self.expands
        remote_rows = self.reaches_rank.sum() - self.reaches_rank[:, group.rank].sum()
        totals = torch.tensor(
            [int(remote_rows), self.experts.numel() if expands else int(self.reaches_rank.sum())]
        )
        dist.all_reduce(totals)
        between, rows = (int(total) * sum(row_bytes) // group.num_ranks for total in totals)
        floor_bytes = rows + len(row_bytes) * self.x.nbytes
        floor = floor_bytes * self.seconds_per_byte
        sizes = (between, floor, *self.traffic_of(step), trips, group.stats()["buffer_bytes"])
        return Measurement(self.phase, len(self.x), max(self.nodes) + 1, what, seconds, *sizes, **more)


def _measure_gpu_decode(config: Config, device: torch.device) -> Iterator[Measurement]:
    case, rounds = _Case(config, device, "decode", config.decode_tokens, fp8=True, max_sms=32), 50
    with case.group as group:
        routed = case.dispatch(exact=False)
        assert routed.scales is not None
        results = (
            routed.tokens.float() * routed.scales.repeat_interleave(128, 1)[:, : config.hidden]
        ).bfloat16()
        case.verify(group.combine(results, routed), case.weights, 0.05)
        fp8, bf16 = config.hidden + routed.scales[0].nbytes, 2 * config.hidden

        def in_graph(step: Callable[[], object]) -> float:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                repeated(step, rounds)()
            seconds = timed(graph.replay, device, rounds)
            group.check()
            return seconds

        def dispatch() -> Routed:
            return case.dispatch(exact=False)

        def both() -> torch.Tensor:
            return group.combine(results, dispatch())

        yield case.measurement("FP8 dispatch", dispatch, in_graph(dispatch), [fp8], case.trips)
        trips = 2 * case.trips
        yield case.measurement("FP8 dispatch and BF16 combine", both, in_graph(both), [fp8, bf16], trips)


def _measure_gpu_prefill(config: Config, device: torch.device) -> Iterator[Measurement]:
    case = _Case(config, device, "prefill", config.prefill_tokens, expand=False, max_sms=24)
    row, trips = [2 * config.hidden], 2 if case.one_node else case.trips
    with case.group as group:
        seconds = timed(repeated(case.dispatch, 5), device, 5)
        yield case.measurement("dispatch", case.dispatch, seconds, row, trips)
        routed = case.dispatch()
        for what, results in (
            ("combine from routed.output", routed.output.copy_(routed.tokens)),
            ("combine from another tensor", routed.tokens.clone()),
        ):
            combine = partial(group.combine, results, routed)
            case.verify(combine(), case.reaches_rank, 0.01)
            yield case.measurement(what, combine, timed(repeated(combine, 5), device, 5), row, trips)
        group.check()


def _round_trip_with_gloo(case: _Case) -> torch.Tensor:
    """The baseline: sort, all-to-all, all-to-all back and unsort. The receiver does not group by expert."""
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


def _measure_on_cpu(config: Config, device: torch.device, phase: str, tokens: int) -> Measurement:
    case = _Case(config, device, phase, tokens)

    def round_trip() -> torch.Tensor:
        routed = case.dispatch()
        return case.group.combine(routed.tokens, routed)

    with case.group:
        for output in (round_trip(), _round_trip_with_gloo(case)):
            case.verify(output, case.weights, 0.01)
        seconds, gloo = timed(round_trip, device), timed(lambda: _round_trip_with_gloo(case), device)
        return case.measurement(
            "dispatch and combine",
            round_trip,
            seconds,
            [2 * config.hidden] * 2,
            3 if case.one_node else 2 * case.trips,
            gloo_seconds=gloo,
        )


def _proxy_commands_per_second(config: Config, device: torch.device) -> float:
    """Puts each rank on a node of its own, with rows so short that only the commands take time."""
    ranks, rounds = dist.get_world_size(), 100
    with ExpertGroup(
        None,
        ranks,
        8,
        1,
        1,
        device=device,
        node=dist.get_rank(),
        transports=config.transports,
        listen=config.listen,
    ) as group:
        ones = torch.ones(1, 8, dtype=torch.bfloat16, device=device)
        inputs = ones, torch.tensor([[(group.rank + 1) % ranks]], device=device), ones[:, :1].float()
        seconds = timed(repeated(lambda: group.dispatch(*inputs, exact=False), rounds), device, rounds)
        group.check()
        return (ranks - 1) / seconds


def measure(config: Config, local_rank: int) -> dict[str, Any]:
    """Returns the report. Every rank of the default process group must call this."""
    device = torch.device(config.device)
    torch.manual_seed(dist.get_rank())
    if device.type == "cuda":
        device = torch.device(
            "cuda", local_rank % torch.cuda.device_count() if device.index is None else device.index
        )
        torch.cuda.set_device(device)
        measurements = [*_measure_gpu_decode(config, device), *_measure_gpu_prefill(config, device)]
    else:
        measurements = [
            _measure_on_cpu(config, device, "decode", config.decode_tokens),
            _measure_on_cpu(config, device, "prefill", config.prefill_tokens),
        ]
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "ranks": dist.get_world_size(),
        "results": [vars(measurement) for measurement in measurements],
        "proxy_commands_per_second": _proxy_commands_per_second(config, device),
    }
