"""One rank of the demo, on the prefill side or the decode side.

The KV cache is sharded, but the model is not. Rank 0 of each side, its leader, runs the whole model. It
exchanges KV heads with its side's other ranks through pipes, in place of tensor-parallel computation.
Between the two sides, the cache moves through `crossdock.kv`.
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
from crossdock.cli.demo.config import DemoConfig, Side
from crossdock.cli.demo.paged_cache import PAGE_LAYOUTS, CacheShape, Layer, Shard
from crossdock.cli.demo.results import ShardInfo

# The lease must outlast a large model's forward pass. A dead peer is noticed without waiting for it.
LEASE_SECONDS = 3600


@dataclass(frozen=True)
class RankSpec:
    """What the parent process gives to one rank."""

    config: DemoConfig
    side: Side
    rank: int
    barrier: Barrier
    # A follower's pipe to its leader. A leader's own pipe goes to the other side's leader, and carries what
    # a request router would: the cache's shape and the first token.
    leader: Connection
    followers: list[Connection]
    prompt: str  # Only prefill-0 is given the prompt.

    @property
    def name(self) -> str:
        return f"{self.side}-{self.rank}"


@dataclass(frozen=True)
class RankReport:
    """What one rank sends back to the parent process."""

    shard: ShardInfo
    routes: set[tuple[str, str]]  # The transport and path of each transfer that the rank posted.
    timestamp: float  # When a prefill rank began the timed hand-off, or a decode rank finished it.
    result_fields: dict[str, Any]  # The fields of DemoResult that only this rank knows.


class Rank:
    """A rank closes nothing: its endpoint and directory client stay open until the parent ends it."""

    def __init__(self, spec: RankSpec, address: str, key: str) -> None:
        self._spec, self._config = spec, spec.config
        self._endpoint = crossdock.Endpoint(spec.name, listen="127.0.0.1", transports=spec.config.transports)
        self._directory = directory.Client(address, key=key)
        self._result_fields: dict[str, Any] = {}

    def run(self) -> RankReport:
        if self._spec.side == "prefill":
            return self._follow_prefill() if self._spec.rank else self._lead_prefill()
        return self._follow_decode() if self._spec.rank else self._lead_decode()

    def _lead_prefill(self) -> RankReport:
        from crossdock.cli.demo.model import Model

        spec, model = self._spec, Model(self._config.model)
        prompt = model.encode(spec.prompt)
        expected, shape = model.generate_reference(prompt, self._config.max_tokens)
        self._result_fields.update(expected=expected, prompt_tokens=len(prompt))
        _send_object(spec.leader, shape)
        shard, decode = self._connect(shape)
        followers = [(pipe, _receive_object(pipe)) for pipe in spec.followers]
        outgoing = self._start_streaming(shard, decode)

        def scatter_layer(index: int, layer: Layer) -> None:
            shard.store(index, _select_heads(layer, shard.cache.heads))
            outgoing.ready(index)
            for pipe, heads in followers:
                # A view would be pickled with all of its storage.
                _send_object(
                    pipe, (index, [plane.to("cpu", copy=True) for plane in _select_heads(layer, heads)])
                )

        _send_object(spec.leader, model.prefill(prompt, scatter_layer))
        outgoing.wait()
        return self._send_timed_repeat(shard, decode)

    def _follow_prefill(self) -> RankReport:
        shard, decode = self._connect(_receive_object(self._spec.leader))
        _send_object(self._spec.leader, shard.cache.heads)
        outgoing = self._start_streaming(shard, decode)
        for _ in shard.cache.layers:
            index, layer = _receive_object(self._spec.leader)
            shard.store(index, layer)
            outgoing.ready(index)
        outgoing.wait()
        return self._send_timed_repeat(shard, decode)

    def _lead_decode(self) -> RankReport:
        from crossdock.cli.demo.model import Model

        model = Model(self._config.model)
        own_shard, report = self._receive_cache()
        layers = _concatenate_heads([own_shard, *(_receive_object(pipe) for pipe in self._spec.followers)])
        tokens = model.decode(layers, _receive_object(self._spec.leader), self._config.max_tokens)
        report.result_fields.update(tokens=tokens, text=model.text_of(tokens))
        return report

    def _follow_decode(self) -> RankReport:
        own_shard, report = self._receive_cache()
        _send_object(self._spec.leader, own_shard)
        return report

    def _connect(self, shape: CacheShape) -> tuple[Shard, kv.Counterpart]:
        spec = self._spec
        for pipe in spec.followers:
            _send_object(pipe, shape)
        shard = Shard(self._endpoint, self._config, spec.side, spec.rank, shape)
        worker = kv.Worker(self._endpoint, shard.cache)
        self._directory.register(spec.name, role=spec.side, manifest=worker.manifest)
        spec.barrier.wait()  # Loading a model may take longer than `find` would wait.
        other: Side = "decode" if spec.side == "prefill" else "prefill"
        entries = self._directory.find(role=other, count=self._config.tp_sizes[other])
        return shard, worker.connect(entry.manifest for entry in entries)

    def _start_streaming(self, shard: Shard, decode: kv.Counterpart) -> kv.Outgoing:
        return decode.send("request", shard.blocks, mode=self._config.mode, stream=True, lease=LEASE_SECONDS)

    def _send_timed_repeat(self, shard: Shard, decode: kv.Counterpart) -> RankReport:
        """Times a second hand-off, because the first also connected, mapped and waited for the model."""
        self._spec.barrier.wait()
        began = time.monotonic()
        outgoing = decode.send("repeat", shard.blocks, mode=self._config.mode)
        outgoing.wait()
        return self._finish(shard, outgoing, began)

    def _receive_cache(self) -> tuple[tuple[range, list[Layer]], RankReport]:
        shard, prefill = self._connect(_receive_object(self._spec.leader))
        prefill.receive("request", shard.blocks, lease=LEASE_SECONDS).wait()
        layers = shard.load()  # Copy now, so that the repeat cannot hide a fault in the first hand-off.
        incoming = prefill.receive("repeat", shard.blocks)
        self._spec.barrier.wait()
        incoming.wait()
        return (shard.cache.heads, layers), self._finish(shard, incoming, time.monotonic())

    def _finish(self, shard: Shard, handoff: kv.HandOff, timestamp: float) -> RankReport:
        spec = self._spec
        spec.barrier.wait()  # No rank may take a core from those that are still being timed.
        shard_info = ShardInfo(
            spec.name, list(shard.cache.heads), *PAGE_LAYOUTS[spec.side], shard.block_count, handoff.nbytes
        )
        return RankReport(shard_info, set(handoff.routes), timestamp, self._result_fields)


def _select_heads(layer: Layer, heads: range) -> Layer:
    return [plane[heads.start : heads.stop] for plane in layer]


def _concatenate_heads(shards: list[tuple[range, list[Layer]]]) -> list[Layer]:
    """Joins the ranks' shards. Where several ranks hold one head, their copies must be equal."""
    distinct: dict[range, list[Layer]] = {}
    for rank, (heads, layers) in enumerate(shards):
        if not all(map(_layers_equal, layers, distinct.setdefault(heads, layers))):
            raise crossdock.Error(f"the copy of head {heads.start} at decode-{rank} differs from another")
    return [
        [torch.cat(planes) for planes in zip(*pieces, strict=True)]
        for pieces in zip(*distinct.values(), strict=True)
    ]


def _layers_equal(first: Layer, second: Layer) -> bool:
    return all(
        torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
        for one, other in zip(first, second, strict=True)
    )


def _send_object(pipe: Connection, message: Any) -> None:
    # `pipe.send` would move each tensor to shared memory, so pickle the message by value.
    pipe.send_bytes(pickle.dumps(message))


def _receive_object(pipe: Connection) -> Any:
    return pickle.loads(pipe.recv_bytes())
