"""A part: one of a worker's caches, registered with the worker's endpoint."""

from typing import Any, Literal, NamedTuple

import numpy as np

import crossdock
from crossdock._native import GpuMark
from crossdock._runtime.arguments import as_index, as_int64
from crossdock.kv._cache import Blocks, Cache
from crossdock.kv._plan import BlockTable, Pattern

# The GPU work that a transfer must follow, as the endpoint's `after` takes it. False means none.
After = GpuMark | Literal[False]


class Part:
    def __init__(self, endpoint: crossdock.Endpoint, name: str, cache: Cache) -> None:
        self.name = name
        self.layout = cache._layout
        self.device = cache._device
        self.num_blocks = cache._num_blocks
        self._regions = [[endpoint.register(view) for view in layer] for layer in cache._byte_views]
        # For each layer and plane, these two hold the bytes from the plane's start to its tensor's end.
        self._byte_views = [self._split_planes(layer) for layer in cache._byte_views]
        self._spans: list[list[crossdock.Span]] = [self._split_planes(layer) for layer in self._regions]
        self._first_layer = self.layout.layers.start

    def _split_planes(self, tensors: list[Any]) -> list[Any]:
        """A layer has either one tensor for all of its planes, or one tensor for each."""
        planes, stride = self.layout.planes, self.layout.plane_stride
        return [tensors[0 if stride else index][index * stride :] for index in range(len(planes))]

    def place(self, blocks: Blocks) -> "Placement":
        """Checks a request's blocks, and copies its table, since the caller may change that afterwards."""
        name, size = self.name, self.layout.block_tokens
        if not isinstance(blocks, Blocks):
            raise TypeError(f"the blocks of part {name!r} must be a kv.Blocks, not {type(blocks).__name__}")
        table = as_int64(blocks.ids, f"ids of part {name!r}").copy()
        stop = len(table) * size if blocks.tokens is None else as_index(blocks.tokens, "tokens")
        tokens = range(as_index(blocks.start, "start"), stop)
        if not 0 <= tokens.start <= stop <= len(table) * size:
            raise ValueError(
                f"part {name!r} has {len(table)} blocks of {size} tokens, "
                f"which don't hold the tokens from {tokens.start} up to {stop}"
            )
        first = tokens.start // size
        used = table[first : -(-stop // size) if tokens else first]
        if (outside := np.flatnonzero((used < 0) | (used >= self.num_blocks))).size:
            raise ValueError(
                f"block {first + outside[0]} of part {name!r} has the id {used[outside[0]]}, "
                f"but the cache has {self.num_blocks:,} blocks"
            )
        ordered = np.sort(used)
        if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
            raise ValueError(f"part {name!r} names the block {repeated[0]} twice")
        return Placement(self, table, tokens)

    def record(self, after: Any) -> After:
        """Records the GPU work that a caller's `after` names now, for a transfer that is posted later."""
        if after is False or (after is None and self.device == "cpu"):
            return False
        return GpuMark(after, self.device)

    def spans(self, layers: range, patterns: list[Pattern]) -> list[crossdock.Span]:
        """Applies each pattern to each layer. Layers have the model's numbers."""
        return [
            planes[plane].blocks(ids, size, stride, offset=offset, axes=axes)
            for planes in self._spans[layers.start - self._first_layer : layers.stop - self._first_layer]
            for plane, ids, size, stride, offset, axes in patterns
        ]

    def byte_view(self, layer: int, plane: int) -> Any:
        return self._byte_views[layer - self._first_layer][plane]

    def close(self) -> None:
        """Returns once no peer can touch the cache."""
        for layer in self._regions:
            for region in layer:
                region.close()
        self._regions = []


class Placement(NamedTuple):
    """Where one request lies in one part."""

    part: Part
    table: BlockTable
    tokens: range
