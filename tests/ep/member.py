"""One rank of a group, in a helper process."""

import datetime
import hashlib
import os
import time
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from crossdock.ep import ExpertGroup
from harness.waiting import MAX_WAIT

from ep import reference

TCP = ("tcp",)
# One node; a node for each rank; and a node of three ranks beside a node of one.
TOPOLOGIES = {
    "mapped": {"ranks": 4},
    "tcp": {"ranks": 3, "transports": TCP},
    "mixed": {"ranks": 4, "nodes": (0, 1, 0, 0)},
}
on_each_topology = pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)


@dataclass(frozen=True)
class Spec:
    """The arguments of a group. `nodes` gives each rank's node label."""

    ranks: int = 2
    experts: int = 24
    hidden: int = 256
    top_k: int = 4
    max_tokens: int = 20
    dtype: torch.dtype = torch.bfloat16
    device: str = "cpu"
    align: int = 1
    fp8: bool = False
    expand: bool = True
    pool_bytes: int | None = None
    buffer_bytes: int | None = None
    relay: str | None = None
    max_sms: int | None = None
    mask_failures: bool = False
    output_hidden: int | None = None
    num_local_experts: int | None = None
    nodes: tuple[int, ...] | None = None
    transports: tuple[str, ...] | None = None
    timeout: float | None = MAX_WAIT


def process_group(store, rank, ranks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return dist.ProcessGroupGloo(dist.FileStore(store, ranks), rank, ranks, datetime.timedelta(seconds=60))


def same_bits(actual, expected):
    actual = actual.detach().cpu()
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return torch.equal(*(tensor.flatten().view(torch.uint8) for tensor in (actual, expected)))


def read_slowly(tensor, side):
    """Queues a delayed copy of a GPU tensor on the stream `side`."""
    side.wait_stream(torch.cuda.current_stream())
    tensor[1:].record_stream(side)  # Recording a view must protect the whole tensor.
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        return tensor.view(torch.uint8).clone().view(tensor.dtype)


class Member:
    """Makes calls on one rank, and checks their results. `absent` lists the ranks that should be masked."""

    def __init__(self, rank, spec, store, **overrides):
        self.rank, self.spec, self.absent = rank, spec, ()
        options = {
            name: value for name, value in vars(spec).items() if name not in ("ranks", "experts", "nodes")
        }
        options |= {
            "num_experts": spec.experts,
            "node": spec.nodes and spec.nodes[rank],
            "listen": "127.0.0.1",
        }
        self.group = ExpertGroup(process_group(store, rank, spec.ranks), **options | overrides)

    def rejoin(self, store):
        self.group.rejoin(process_group(store, self.rank, self.spec.ranks))
        self.absent = ()

    def batches(self, seed, counts=None, routing="random"):
        batches = reference.make_batches(self.spec, seed, counts, routing)
        empty = reference.Batch(*(tensor[:0] for tensor in batches[0].to("cpu")))
        return [empty if rank in self.absent else batch for rank, batch in enumerate(batches)]

    def dispatch(self, batches, **options):
        return self.group.dispatch(*batches[self.rank].to(self.spec.device), **options)

    def compute(self, routed):
        """Runs this rank's experts on their rows, without waiting for the device."""
        spec, first = self.spec, self.rank * self.group.num_local_experts
        rows = reference.dequantize(routed.tokens, routed.scales, spec.dtype) if spec.fp8 else routed.tokens
        if not spec.expand:
            ids = (routed.topk_idx + first).where(routed.topk_idx >= 0, -1)
            return reference.rank_sum(spec, rows, ids, routed.topk_weights, self.rank)
        numbers = torch.arange(len(rows), device=rows.device)
        return reference.run_expert(
            rows, first + torch.bucketize(numbers, routed.offsets[1:].long(), right=True)
        )

    def check_rows(self, batches, routed, exact):
        spec, local = self.spec, self.group.num_local_experts
        x, experts, weights = (
            torch.cat(parts) for parts in zip(*(batch.to("cpu") for batch in batches), strict=True)
        )
        sent = reference.quantize(x) if spec.fp8 else (x,)
        arrived = [tensor.cpu() for tensor in (routed.tokens, routed.scales) if tensor is not None]
        here = experts.div(local, rounding_mode="floor") == self.rank
        if not spec.expand:
            sent += ((experts % local).where(here, -1), weights.where(here, 0))
            arrived += [routed.topk_idx.cpu(), routed.topk_weights.cpu()]

        received_tokens = reference.received_tokens(spec, batches, self.rank)
        entries = torch.bincount(experts[here] % local, minlength=local).tolist()
        assert routed.counts.tolist() == (list(map(len, received_tokens)) if spec.expand else entries)
        offsets = [0]
        for tokens in received_tokens:
            start, end = offsets[-1], offsets[-1] + len(tokens)
            offsets.append(end + -len(tokens) % spec.align)
            for ours, theirs in zip(arrived, sent, strict=True):
                assert same_bits(ours[start:end], theirs[tokens])
                assert not ours[end : offsets[-1]].view(torch.uint8).any()
        assert routed.offsets.tolist() == offsets
        assert len(routed.tokens) == offsets[-1] if exact else len(routed.tokens) >= offsets[-1]

    def check_sums(self, batches, output):
        """Compares a combine's output with the reference, and returns a hash of its bits."""
        expected = reference.combined(self.spec, batches[self.rank], self.group.stats()["nodes"], self.absent)
        output = output.cpu()
        self.group.check()
        assert torch.equal(output.isnan(), expected.isnan())
        assert same_bits(output.nan_to_num(), expected.nan_to_num())
        return hashlib.sha256(output.flatten().view(torch.uint8).numpy()).hexdigest()

    def round(self, seed, counts=None, routing="random", exact=True, wait=True, in_place=False, delay=0):
        batches = self.batches(seed, counts, routing)
        routed = self.dispatch(batches, exact=exact, wait=wait)
        time.sleep(delay)
        routed = routed if wait else routed.wait()
        results = self.compute(routed)
        results = routed.output.copy_(results) if in_place else results
        output = self.group.combine(results, routed, wait=wait)
        if wait or self.spec.buffer_bytes is None:
            results.fill_(7)
        time.sleep(delay)
        digest = self.check_sums(batches, output if wait else output.wait())
        self.check_rows(batches, routed, exact)
        return digest

    def rounds(self, count, **options):
        return [self.round(seed, **options) for seed in range(count)]

    def every_kind_of_round(self, seed):
        """Runs each combination of options, and then rounds in which the ranks' options differ."""
        ways = [
            (True, True, False),
            (False, True, False),
            (True, False, False),
            (False, False, True),
            (True, True, True),
        ]
        turns = [*ways, *(ways[(self.rank + shift) % len(ways)] for shift in (0, 4))]
        return [
            self.round(seed + number, exact=exact, wait=wait, in_place=in_place)
            for number, (exact, wait, in_place) in enumerate(turns)
        ]

    def two_in_flight(self, count, exact=False, delay=0):
        for seed in range(0, 2 * count, 2):
            pair = [self.batches(seed + number, routing="skewed") for number in range(2)]
            dispatches = [self.dispatch(batches, exact=exact, wait=False) for batches in pair]
            combines = []
            for pending in dispatches:
                time.sleep(delay)
                combines.append(self.group.combine(self.compute(pending.wait()), pending.wait(), wait=False))
            for batches, dispatch, combine in zip(pair, dispatches, combines, strict=True):
                self.check_sums(batches, combine.wait())
                self.check_rows(batches, dispatch.wait(), exact)

    def internode_bytes(self):
        return self.group.stats()["proxy_bytes"]
