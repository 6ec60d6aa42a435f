"""A paged KV cache, as a server keeps it: a request's blocks lie in whichever slots were free."""

import math
from dataclasses import dataclass

import numpy as np
import torch

import crossdock
from crossdock._demo.model import Cache

BLOCK_TOKENS = 16
SLOTS_PER_BLOCK = 4


@dataclass(frozen=True)
class Shape:
    """All that the decoder is told of the prompt."""

    tokens: int
    dtype: str
    parts: dict[str, list[int]]  # the shape of one token in each

    @staticmethod
    def of(cache: Cache) -> "Shape":
        some = next(iter(cache.values()))
        parts = {name: list(part.shape[1:]) for name, part in cache.items()}
        return Shape(len(some), str(some.dtype).removeprefix("torch."), parts)


class PagedCache:
    def __init__(self, endpoint: crossdock.Endpoint, shape: Shape, device: str) -> None:
        dtype, blocks = getattr(torch, shape.dtype), math.ceil(shape.tokens / BLOCK_TOKENS)
        slots = SLOTS_PER_BLOCK * blocks
        block_bytes = {
            name: BLOCK_TOKENS * math.prod(token) * dtype.itemsize for name, token in shape.parts.items()
        }
        region = endpoint.allocate(slots * sum(block_bytes.values()), device)
        memory = torch.from_dlpack(region)

        self.table = np.random.default_rng().permutation(slots)[:blocks]
        self.spans: dict[str, crossdock.Span] = {}
        self._parts: Cache = {}
        start = 0
        for name, size in block_bytes.items():
            self.spans[name] = region.blocks(self.table, size, offset=start)
            self._parts[name] = memory[start : start + slots * size].view(dtype).view(-1, *shape.parts[name])
            start += slots * size
        rows = (BLOCK_TOKENS * self.table[:, None] + np.arange(BLOCK_TOKENS)).ravel()[: shape.tokens]
        self._rows = torch.from_numpy(rows).to(device)

    def store(self, cache: Cache) -> None:
        for name, part in cache.items():
            self._parts[name][self._rows] = part

    def load(self) -> Cache:
        return {name: part[self._rows] for name, part in self._parts.items()}
