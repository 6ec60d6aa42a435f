"""One rank of a program written for DeepEP, and the results that it must get, in plain PyTorch."""

import contextlib
import functools
import os
from unittest import mock

import pytest
import torch
from crossdock import deep_ep
from crossdock.ep._lowlevel import Communicator
from ep import reference
from ep.member import Spec, process_group, same_bits

SPEC = Spec(ranks=3, experts=12, hidden=512, top_k=4, max_tokens=20)
on_each_topology = pytest.mark.parametrize(
    "topology", [{}, {"transports": ("tcp",)}, {"nodes": (0, 0, 1)}], ids=["one node", "tcp", "two nodes"]
)


class DeepEpMember:
    def __init__(self, rank, spec, store):
        self.rank, self.spec, self.device = rank, spec, spec.device
        self.local = spec.experts // spec.ranks
        self.group = process_group(store, rank, spec.ranks)
        self.nodes = spec.nodes or (range(spec.ranks) if spec.transports else [0] * spec.ranks)
        self.buffers = []

    def buffer(self, *arguments, **options):
        self.buffers.append(deep_ep.Buffer(self.group, *arguments, explicitly_destroy=True, **options))
        return self.buffers[-1]

    def elastic(self, **options):
        self.buffers.append(deep_ep.ElasticBuffer(self.group, explicitly_destroy=True, **options))
        return self.buffers[-1]

    def make_batches(self, seed, counts=None, routing="random"):
        """Makes a batch for every rank, from which the other methods work, and returns this rank's."""
        self.batches = reference.make_batches(self.spec, seed, counts, routing)
        self.own = self.batches[self.rank]
        self.x, self.ids, self.weights = (
            torch.cat(parts) for parts in zip(*(b.to("cpu") for b in self.batches), strict=True)
        )
        self.sources = torch.cat([torch.full((len(b.x),), rank) for rank, b in enumerate(self.batches)])
        self.indices = torch.cat([torch.arange(len(b.x)) for b in self.batches])
        self.is_local = self.owners(self.ids) == self.rank
        self.arrived = self.is_local.any(1).nonzero()[:, 0]
        self.by_expert = [(self.ids == self.rank * self.local + e).nonzero() for e in range(self.local)]
        return self.own.to(self.device)

    def owners(self, ids):
        return ids.div(self.local, rounding_mode="floor")

    def local_ids(self):
        return (self.ids - self.rank * self.local).where(self.is_local, -1)[self.arrived]

    def source_ends(self):
        return torch.bincount(self.sources[self.arrived], minlength=self.spec.ranks).cumsum(0).int()

    def scaled_by_rank(self, rows, rank=None):
        """Plays a rank's experts, which scale each row by a factor of that rank's."""
        return rows * (1.5 + (self.rank if rank is None else rank))

    def sum_of_ranks(self, share, biases=(), by_slot=False):
        """The expected sums of a combine. `share(rank)` is that rank's result for this rank's tokens."""
        owners, nodes = self.owners(self.own.topk_idx), list(self.nodes)
        senders = list(range(self.spec.ranks)) if len(set(nodes)) == 1 else nodes
        partials, lasts = [], []
        for sender in sorted(set(senders)):
            ranks = [rank for rank in range(self.spec.ranks) if senders[rank] == sender]
            partials.append(
                sum(share(rank).float().where((owners == rank).any(1, True), 0) for rank in ranks).to(
                    self.spec.dtype
                )
            )
            slots = torch.arange(owners.shape[1]).where(torch.isin(owners, torch.tensor(ranks)), -1)
            lasts.append(slots.amax(1) if by_slot else torch.full((len(owners),), sender))
        order = torch.stack(lasts).argsort(0)[..., None].expand(-1, -1, self.spec.hidden)
        terms = [*(bias.cpu() for bias in biases), *torch.stack(partials).gather(0, order)]
        return sum((term.float() for term in terms), torch.zeros(self.own.x.shape)).to(self.spec.dtype)

    def weighted_sum(self, x, absent=()):
        total = torch.zeros(x.shape)
        for ids, weights in zip(self.own.topk_idx.T, self.own.topk_weights.T, strict=True):
            present = (ids >= 0) & ~torch.isin(self.owners(ids), torch.tensor(absent, dtype=torch.int64))
            total += (weights[:, None] * reference.run_expert(x, ids).float()).where(present[:, None], 0)
        return total.to(x.dtype)


def check(actual, expected):
    assert same_bits(actual.contiguous(), expected.contiguous()), f"{actual}\nis not\n{expected}"


def rank_program(function):
    """Turns `function(member, ...)` into a program for `Job.run_program`."""

    @functools.wraps(function)
    def program(rank, spec, store, **options):
        settings = {"CROSSDOCK_LISTEN": "127.0.0.1", "CROSSDOCK_TIMEOUT": str(spec.timeout)}
        settings |= {"CROSSDOCK_TRANSPORTS": ",".join(spec.transports)} if spec.transports else {}
        # DeepEP's API has no way to label a node, so the label is added to the communicator's options.
        construct = Communicator.__init__

        def construct_on_node(self, all_gather, options, device):
            options.node = str(spec.nodes[rank]) if spec.nodes else ""
            construct(self, all_gather, options, device)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, settings))
            stack.enter_context(mock.patch.object(Communicator, "__init__", construct_on_node))
            member = DeepEpMember(rank, spec, store)
            try:
                return function(member, **options)
            finally:
                for buffer in member.buffers:
                    buffer.destroy()

    return program


def quantize_rounded(x):
    groups = x.float().unflatten(1, (-1, 128))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-4) / torch.full((1, 1, 1), 448.0)
    scales = torch.exp2(scales.double().log2().ceil()).float()
    return (groups / scales).flatten(1).to(torch.float8_e4m3fn), scales[..., 0]


def pack_exponents(scales):
    return (
        (scales.contiguous().view(torch.int32) >> 23)
        .to(torch.uint8)
        .view(-1)
        .view(torch.int32)
        .view(len(scales), scales.shape[1] // 4)
    )


def aligned(count, unit):
    return -(-count // unit) * unit


def run_slabs(member, rows):
    ids = member.rank * member.local + torch.arange(member.local, device=member.device)
    return reference.run_expert(rows.flatten(0, 1), ids.repeat_interleave(rows.shape[1])).view(rows.shape)


def low_latency_buffer(member, **options):
    spec = member.spec
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
        spec.max_tokens, spec.hidden, spec.ranks, spec.experts
    )
    return member.buffer(0, size, True, member.local, allow_mnnvl=False, **options)
