"""A member's KV cache. Each thread has a share of its blocks."""

import random

import numpy as np
from crossdock import kv
from harness.memory import GUARD, GUARD_BYTES, Memory, bare_tensor, difference

from system.soak.checks import noise, require

LAYERS, TOKENS, HEADS, DIM = 3, 128, 4, 64
AXES = ("kv", "block", "token", "head", "dim")
LAYOUTS = (("kv block token head dim", 16), ("block kv head token dim", 32), ("kv block head token dim", 8))


def values_of(contents):
    return contents.take(LAYERS * 2 * TOKENS * HEADS * DIM * 2).view(np.uint16).reshape(LAYERS, 2, TOKENS, -1)


class Pages:
    def __init__(self, index, shares):
        axes, self.block_tokens = LAYOUTS[index % len(LAYOUTS)]
        blocks = shares * TOKENS // self.block_tokens
        counts = dict(zip(AXES, (2, blocks, self.block_tokens, HEADS, DIM), strict=True))
        shape = [LAYERS, *(counts[axis] for axis in axes.split())]
        self._whole = bare_tensor(Memory.HOST, 2 * int(np.prod(shape)) + 2 * GUARD_BYTES)
        self._whole[:] = GUARD
        layers = self._whole[GUARD_BYTES:-GUARD_BYTES].view(np.uint16).reshape(shape)
        self.cache = kv.Cache(list(layers.view(np.float16)), axes, model="soak")
        self.by_block = layers.transpose(0, *(1 + axes.split().index(axis) for axis in AXES))
        ids = random.Random(index).sample(range(blocks), blocks)
        self.tables = [ids[share::shares] for share in range(shares)]

    def require_guards(self):
        for guard in (self._whole[:GUARD_BYTES], self._whole[-GUARD_BYTES:]):
            require(not difference(guard, GUARD), "stray write: in a guard of the KV cache")


class Share:
    """One request's blocks. As in an Arena, they hold `contents` between uses."""

    def __init__(self, pages, number, rng):
        self._pages, self._rng = pages, rng
        self.table = pages.tables[number]
        self.refill()

    def read(self):
        return self._pages.by_block[:, :, self.table].reshape(LAYERS, 2, TOKENS, -1)

    def refill(self):
        self.contents = noise(self._rng)
        values = values_of(self.contents).reshape(LAYERS, 2, len(self.table), -1, HEADS, DIM)
        self._pages.by_block[:, :, self.table] = values

    def require_untouched(self):
        require(np.array_equal(self.read(), values_of(self.contents)), "late write: in the KV cache")
        self._pages.require_guards()
