"""Times dispatch and combine on one rank of `crossdock bench ep`. Every rank makes the same calls."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from crossdock.cli.bench.ep_case import Case, Config, Measurement
from crossdock.cli.bench.ep_clock import repeated, timed
from crossdock.ep import ExpertGroup, Routed


def _measure_gpu_decode(config: Config, device: torch.device) -> Iterator[Measurement]:
    case, rounds = Case(config, device, "decode", config.decode_tokens, fp8=True, max_sms=32), 50
    with case.group as group:
        routed = case.dispatch(exact=False)
        assert routed.scales is not None
        results = (
            routed.tokens.float() * routed.scales.repeat_interleave(128, 1)[:, : config.hidden]
        ).bfloat16()
        case.verify(group.combine(results, routed), case.topk_weights, 0.05)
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
    case = Case(config, device, "prefill", config.prefill_tokens, expand=False, max_sms=24)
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


def _round_trip_with_gloo(case: Case) -> torch.Tensor:
    """The baseline: sort, all-to-all, all-to-all back and unsort. The receiver does not group by expert."""
    (tokens, top_k), group = case.topk_idx.shape, case.group
    order = case.topk_idx.flatten().argsort()
    sent = torch.bincount(case.topk_idx.flatten() // group.num_local_experts, minlength=group.num_ranks)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    outgoing, rows = (
        case.x.index_select(0, order // top_k),
        case.x.new_empty(int(received.sum()), group.hidden),
    )
    dist.all_to_all_single(rows, outgoing, received.tolist(), sent.tolist())
    dist.all_to_all_single(outgoing, rows, sent.tolist(), received.tolist())
    unsorted = outgoing.index_select(0, order.argsort()).view(tokens, top_k, -1)
    return torch.bmm(case.topk_weights.bfloat16()[:, None], unsorted)[:, 0]


def _measure_on_cpu(config: Config, device: torch.device, phase: str, tokens: int) -> Measurement:
    case = Case(config, device, phase, tokens)

    def round_trip() -> torch.Tensor:
        routed = case.dispatch()
        return case.group.combine(routed.tokens, routed)

    with case.group:
        for output in (round_trip(), _round_trip_with_gloo(case)):
            case.verify(output, case.topk_weights, 0.01)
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
