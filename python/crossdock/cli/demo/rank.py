"""What each rank does.

Only rank 0 of a side runs the model. Pipes to the side's other ranks stand in for the tensor-parallel
arithmetic that would make and use their heads. From one side to the other, the cache moves by crossdock.kv.
"""

import pickle
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from typing import Any

import torch

import crossdock
from crossdock import directory, kv
from crossdock.cli.demo.job import Holding, Job, Side
from crossdock.cli.demo.paged_cache import PAGING, Layer, Shape, Shard

# A large model's forward pass is slow. A dead peer is noticed without the lease.
LEASE_SECONDS = 3600


@dataclass(frozen=True)
class Seat:
    """One rank's place in the demo."""

    job: Job
    side: Side
    rank: int
    everyone: Barrier
    # Leads to rank 0 of its side. Rank 0's leads to the other side's, and carries what a router would:
    # the cache's shape and the first token.
    leader: Connection
    followers: list[Connection]
    prompt: str  # empty but for prefill-0

    @property
    def name(self) -> str:
        return f"{self.side}-{self.rank}"


@dataclass(frozen=True)
class Report:
    holding: Holding
    ways: set[tuple[str, str]]  # the transport and the path of each transfer that it posted
    clock: float  # when the timed hand-off began, at a prefill rank; when it ended, at a decode rank
    findings: dict[str, Any]  # the fields of the outcome that it alone knows


class Rank:
    """What it opens stays open until its process is ended."""

    def __init__(self, seat: Seat, address: str, key: str) -> None:
        self._seat, self._job = seat, seat.job
        self._endpoint = crossdock.Endpoint(seat.name, listen="127.0.0.1", transports=seat.job.transports)
        self._directory = directory.Client(address, key=key)
        self._findings: dict[str, Any] = {}

    def run(self) -> Report:
        if self._seat.side == "prefill":
            return self._follow_prefill() if self._seat.rank else self._lead_prefill()
        return self._follow_decode() if self._seat.rank else self._lead_decode()

    def _lead_prefill(self) -> Report:
        from crossdock.cli.demo.model import Model

        seat, model = self._seat, Model(self._job.recipe)
        prompt = model.encode(seat.prompt)
        expected, shape = model.generate_alone(prompt, self._job.most_tokens)
        self._findings.update(expected=expected, prompt_tokens=len(prompt))
        _give(seat.leader, shape)
        shard, decode = self._connect(shape)
        followers = [(pipe, _take(pipe)) for pipe in seat.followers]
        outgoing = self._stream(shard, decode)

        def deal(index: int, layer: Layer) -> None:
            shard.store(index, _cut(layer, shard.cache.heads))
            outgoing.ready(index)
            for pipe, heads in followers:
                # A view would be pickled with all of its storage.
                _give(pipe, (index, [plane.to("cpu", copy=True) for plane in _cut(layer, heads)]))

        _give(seat.leader, model.prefill(prompt, deal))
        outgoing.wait()
        return self._time_sending(shard, decode)

    def _follow_prefill(self) -> Report:
        shard, decode = self._connect(_take(self._seat.leader))
        _give(self._seat.leader, shard.cache.heads)
        outgoing = self._stream(shard, decode)
        for _ in shard.cache.layers:
            index, layer = _take(self._seat.leader)
            shard.store(index, layer)
            outgoing.ready(index)
        outgoing.wait()
        return self._time_sending(shard, decode)

    def _lead_decode(self) -> Report:
        from crossdock.cli.demo.model import Model

        model = Model(self._job.recipe)
        own, report = self._receive()
        layers = _assemble([own, *(_take(pipe) for pipe in self._seat.followers)])
        tokens = model.decode(layers, _take(self._seat.leader), self._job.most_tokens)
        report.findings.update(tokens=tokens, text=model.text_of(tokens))
        return report

    def _follow_decode(self) -> Report:
        own, report = self._receive()
        _give(self._seat.leader, own)
        return report

    def _connect(self, shape: Shape) -> tuple[Shard, kv.Counterpart]:
        seat = self._seat
        for pipe in seat.followers:
            _give(pipe, shape)
        shard = Shard(self._endpoint, self._job, seat.side, seat.rank, shape)
        worker = kv.Worker(self._endpoint, shard.cache)
        self._directory.register(seat.name, role=seat.side, manifest=worker.manifest)
        seat.everyone.wait()  # loading a model may take longer than any timeout
        other: Side = "decode" if seat.side == "prefill" else "prefill"
        entries = self._directory.find(role=other, count=self._job.tp_sizes[other])
        return shard, worker.connect(entry.manifest for entry in entries)

    def _stream(self, shard: Shard, decode: kv.Counterpart) -> kv.Outgoing:
        return decode.send("request", shard.blocks, mode=self._job.mode, stream=True, lease=LEASE_SECONDS)

    def _time_sending(self, shard: Shard, decode: kv.Counterpart) -> Report:
        """The first hand-off connected, mapped and waited for the model, so the rate is that of a repeat."""
        self._seat.everyone.wait()
        began = time.monotonic()
        outgoing = decode.send("repeat", shard.blocks, mode=self._job.mode)
        outgoing.wait()
        return self._conclude(shard, outgoing, began)

    def _receive(self) -> tuple[tuple[range, list[Layer]], Report]:
        shard, prefill = self._connect(_take(self._seat.leader))
        prefill.receive("request", shard.blocks, lease=LEASE_SECONDS).wait()
        layers = shard.load()  # now, so that the repeat can't mend it
        incoming = prefill.receive("repeat", shard.blocks)
        self._seat.everyone.wait()
        incoming.wait()
        return (shard.cache.heads, layers), self._conclude(shard, incoming, time.monotonic())

    def _conclude(self, shard: Shard, handoff: kv.HandOff, clock: float) -> Report:
        seat = self._seat
        seat.everyone.wait()  # no rank takes a core from those that are still being timed
        holding = Holding(
            seat.name, list(shard.cache.heads), *PAGING[seat.side], shard.block_count, handoff.nbytes
        )
        return Report(holding, set(handoff.routes), clock, self._findings)


def _cut(layer: Layer, heads: range) -> Layer:
    return [plane[heads.start : heads.stop] for plane in layer]


def _assemble(shards: list[tuple[range, list[Layer]]]) -> list[Layer]:
    """Puts the heads together. The model uses one copy of each, so the others are compared with it."""
    distinct: dict[range, list[Layer]] = {}
    for rank, (heads, layers) in enumerate(shards):
        if not all(map(_same, layers, distinct.setdefault(heads, layers))):
            raise crossdock.Error(f"the copy of head {heads.start} at decode-{rank} differs from another")
    return [
        [torch.cat(planes) for planes in zip(*pieces, strict=True)]
        for pieces in zip(*distinct.values(), strict=True)
    ]


def _same(first: Layer, second: Layer) -> bool:
    return all(
        torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
        for one, other in zip(first, second, strict=True)
    )


def _give(pipe: Connection, message: Any) -> None:
    # By value: `pipe.send` would put each tensor in shared memory.
    pipe.send_bytes(pickle.dumps(message))


def _take(pipe: Connection) -> Any:
    return pickle.loads(pipe.recv_bytes())
