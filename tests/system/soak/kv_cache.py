"""A worker's KV cache. Each of the worker's threads has the blocks of one request to itself."""

import random

import numpy as np
from crossdock import kv

from system.soak.checks import Guarded, random_contents, require

LAYERS, TOKENS, HEADS, DIM = 3, 128, 4, 64
AXES = ("kv", "block", "token", "head", "dim")
LAYOUTS = (("kv block token head dim", 16), ("block kv head token dim", 32), ("kv block head token dim", 8))


def values_of(contents):
    return contents.take(LAYERS * 2 * TOKENS * HEADS * DIM * 2).view(np.uint16).reshape(LAYERS, 2, TOKENS, -1)


class SoakCache:
    def __init__(self, index, requests):
        axes, self.block_tokens = LAYOUTS[index % len(LAYOUTS)]
        blocks = requests * TOKENS // self.block_tokens
        counts = dict(zip(AXES, (2, blocks, self.block_tokens, HEADS, DIM), strict=True))
        shape = [LAYERS, *(counts[axis] for axis in axes.split())]
        self.memory = Guarded(2 * int(np.prod(shape)), "the KV cache")
        layers = self.memory.bytes.view(np.uint16).reshape(shape)
        self.cache = kv.Cache(list(layers.view(np.float16)), axes, model="soak")
        self.by_block = layers.transpose(0, *(1 + axes.split().index(axis) for axis in AXES))
        ids = random.Random(index).sample(range(blocks), blocks)
        self.tables = [ids[request::requests] for request in range(requests)]


class RequestBlocks:
    """One request's blocks. Like an Arena, they hold `contents` between rounds."""

    def __init__(self, kv_cache, number, rng):
        self._kv_cache, self._rng = kv_cache, rng
        self.table = kv_cache.tables[number]
        self.refill()

    def read(self):
        return self._kv_cache.by_block[:, :, self.table].reshape(LAYERS, 2, TOKENS, -1)

    def refill(self):
        self.contents = random_contents(self._rng)
        values = values_of(self.contents).reshape(LAYERS, 2, len(self.table), -1, HEADS, DIM)
        self._kv_cache.by_block[:, :, self.table] = values

    def require_untouched(self):
        require(np.array_equal(self.read(), values_of(self.contents)), "late write: in the KV cache")
        self._kv_cache.memory.require_guards()
