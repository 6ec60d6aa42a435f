"""A rank for tests: its caches, and a copy of what they must hold, which is computed by plain indexing."""

import itertools
import math
import zlib
from dataclasses import dataclass, replace

import crossdock
import numpy as np
from crossdock import kv

CANONICAL = "kv", "block", "token", "head", "dim"
UNTOUCHED = 0xEE


@dataclass(frozen=True)
class Shape:
    """Describes one part on one rank. With several `widths`, keys and values are separate tensors."""

    axes: str = "kv block token head dim"
    widths: tuple[int, ...] = (16,)
    dtype: str = "int16"
    kv_heads: int = 4
    block_tokens: int = 4
    blocks: int = 32
    tp_rank: int = 0
    tp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1
    cp_interleave: int = 1
    layers: range = range(3)
    total_layers: int = 3
    padding: int = 0  # unused entries at the end of each axis
    model: str = "toy"
    opaque: bool = False

    def sharded(self, tp_size, cp_size=1):
        return [
            replace(self, tp_rank=tp_rank, tp_size=tp_size, cp_rank=cp_rank, cp_size=cp_size)
            for tp_rank in range(tp_size)
            for cp_rank in range(cp_size)
        ]

    def held(self, tokens):
        """Those of a request's first `tokens` tokens that this rank holds, in the order of its blocks."""
        owners = itertools.cycle(np.repeat(range(self.cp_size), self.cp_interleave))
        return np.array([token for token in range(tokens) if next(owners) == self.cp_rank], np.int64)

    @property
    def heads(self):
        if self.tp_size > self.kv_heads:
            return [math.floor(self.tp_rank / self.tp_size * self.kv_heads + 1e-9)]
        edges = [rank * self.kv_heads // self.tp_size for rank in range(self.tp_size + 1)]
        return list(range(edges[self.tp_rank], edges[self.tp_rank + 1]))


class Pool:
    """The memory of one part. `expected` mirrors all of it, gaps and free blocks included."""

    def __init__(self, name, shape, endpoint, device):
        self.name, self.shape, self.device = name, shape, device
        names = shape.axes.split()
        self._sizes = [
            {
                "kv": 2,
                "block": shape.blocks,
                "token": shape.block_tokens,
                "head": len(shape.heads),
                "dim": width,
            }
            for width in shape.widths
        ]
        self.expected = [
            [
                np.full([sizes[name] + shape.padding for name in names], UNTOUCHED).astype(shape.dtype)
                for sizes in self._sizes
            ]
            for _ in shape.layers
        ]
        self.memory = [[self._allocate(array, endpoint) for array in layer] for layer in self.expected]
        tensors = [list(map(self._unpadded, layer, self._sizes)) for layer in self.memory]
        where = {
            "model": shape.model,
            "tp_rank": shape.tp_rank,
            "tp_size": shape.tp_size,
            "first_layer": shape.layers.start,
            "total_layers": shape.total_layers,
        }
        if shape.opaque:
            self.cache = kv.State(tensors, replicated=shape.kv_heads == 1, **where)
        else:
            where |= {name: getattr(shape, name) for name in ("cp_rank", "cp_size", "cp_interleave")}
            self.cache = kv.Cache(tensors, shape.axes, kv_heads=shape.kv_heads, **where)

    def _allocate(self, array, endpoint):
        if self.device == "cuda":
            import torch

            return torch.from_numpy(array).cuda()
        if self.device == "cpu":
            return array.copy()
        mapped = np.asarray(endpoint.allocate(array.nbytes)).view(array.dtype).reshape(array.shape)
        mapped[...] = array
        return mapped

    def _unpadded(self, array, sizes):
        return array[tuple(slice(sizes[name]) for name in self.shape.axes.split())]

    def _planes(self, layer):
        """Views shaped [block, token, head, dim]."""
        names = self.shape.axes.split()
        names += [name for name in CANONICAL if name not in names]
        planes = []
        for array, sizes in zip(layer, self._sizes, strict=True):
            view = self._unpadded(array, sizes)
            view = view[(..., *[None] * (5 - view.ndim))]
            order = [names.index(name) for name in CANONICAL]
            planes.extend(view.transpose(order) if isinstance(view, np.ndarray) else view.permute(order))
        return planes

    def put(self, arrays, request, blocks, layers=None):
        """Writes a request's values into `memory` or `expected`. They don't depend on the layout."""
        size = self.shape.block_tokens
        stop = len(blocks.ids) * size if blocks.tokens is None else blocks.tokens
        held = self.shape.held(stop)
        positions = np.flatnonzero(held >= blocks.start)
        tokens = held[positions]
        where = np.asarray(blocks.ids, np.int64)[positions // size], positions % size
        for layer, tensors in zip(self.shape.layers, arrays, strict=True):
            for index, plane in enumerate(self._planes(tensors) if layers is None or layer in layers else []):
                random = np.random.default_rng(zlib.crc32(repr((request, self.name, layer, index)).encode()))
                values = random.integers(1, 1 << 31, (stop, self.shape.kv_heads, plane.shape[-1]))
                values = values[tokens][:, self.shape.heads].astype(self.shape.dtype)
                if not isinstance(plane, np.ndarray):
                    import torch

                    values = torch.from_numpy(values).cuda()
                plane[where] = values

    def matches(self):
        return all(
            np.array_equal(found if isinstance(found, np.ndarray) else found.cpu().numpy(), wanted)
            for layers in zip(self.memory, self.expected, strict=True)
            for found, wanted in zip(*layers, strict=True)
        )


class Rank:
    def __init__(self, endpoint, shapes, device="cpu"):
        """`device` is "cpu", "mapped" or "cuda"."""
        shapes = shapes if isinstance(shapes, dict) else {"kv": shapes}
        self.pools = {name: Pool(name, shape, endpoint, device) for name, shape in shapes.items()}
        self.worker = kv.Worker(endpoint, {name: pool.cache for name, pool in self.pools.items()})
        self.endpoint = endpoint
        self.other = None

    def connect(self, manifests):
        self.other = self.worker.connect(manifests)
        return self.other

    def _parts(self, blocks):
        blocks = blocks if isinstance(blocks, dict) else {"kv": blocks}
        return [(self.pools[name], part_blocks) for name, part_blocks in blocks.items()]

    def expect(self, request, blocks):
        for pool, part_blocks in self._parts(blocks):
            pool.put(pool.expected, request, part_blocks)

    def fill(self, request, blocks, layers=None):
        for pool, part_blocks in self._parts(blocks):
            pool.put(pool.expected, request, part_blocks, layers)
            pool.put(pool.memory, request, part_blocks, layers)

    def matches(self):
        return all(pool.matches() for pool in self.pools.values())

    def has_moved_data(self):
        transports = self.endpoint.stats()["transports"].values()
        return any(counts["bytes_written"] + counts["bytes_read"] for counts in transports)

    def tickets(self):
        """Counts the tickets of hand-offs, which are all but that of the worker's heartbeat word."""
        return self.endpoint.stats()["tickets"] - 1

    def close(self):
        self.worker.close()


def make_rank(name, shapes, device="cpu", **options):
    return Rank(crossdock.Endpoint(name, listen="127.0.0.1", **options), shapes, device)


def outcome(handoff):
    """Waits for a hand-off, and returns its error or None."""
    try:
        handoff.wait()
    except crossdock.Error as error:
        return error
    return None


def remote_outcome(handoff):
    """The `outcome` of a hand-off in another process."""
    return handoff.process.run(outcome, handoff)


def connect(senders, receivers):
    for ours, theirs in ((senders, receivers), (receivers, senders)):
        manifests = [rank.worker.manifest for rank in theirs]
        for rank in ours:
            rank.connect(manifests)
