"""A part: one of a worker's caches, registered with the worker's endpoint."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

import crossdock
from crossdock._native import GpuMark
from crossdock._runtime.arguments import as_index, as_int64
from crossdock.kv._cache import Blocks, Cache
from crossdock.kv._plan import BlockTable, Pattern
from crossdock.kv._registrations import Registrations

# The GPU work that a transfer must follow, as the endpoint's `after` takes it. False means none.
After = GpuMark | Literal[False]


class Part:
    def __init__(self, name: str, cache: Cache, registrations: Registrations) -> None:
        self.name = name
        self.layout = cache._layout
        self.device = cache._device
        self.num_blocks = cache._num_blocks
        self.registrations = registrations
        # These two are by the model's layer, and then by plane. A span ends where its tensor does.
        self._planes = dict(zip(self.layout.layers, cache._planes, strict=True))
        self._spans = {
            layer: [registrations.span(tensor)[offset:] for tensor, offset in planes]
            for layer, planes in self._planes.items()
        }
        self._first = self.layout.first_layer
        self._movable = [{tensor for tensor, _ in planes if tensor.is_torch} for planes in cache._planes]

    def place(self, blocks: Blocks) -> "Placement":
        """Checks a request's blocks, and copies its table, since the caller may change that afterwards."""
        name, size, share = self.name, self.layout.block_tokens, self.layout.tokens
        if not isinstance(blocks, Blocks):
            raise TypeError(f"the blocks of part {name!r} must be a kv.Blocks, not {type(blocks).__name__}")
        table = as_int64(blocks.ids, f"ids of part {name!r}").copy()
        room = len(table) * size
        if blocks.tokens is None:
            stop = room // share.interleave * share.interleave * share.size
        else:
            stop = as_index(blocks.tokens, "tokens")
        tokens = range(as_index(blocks.start, "start"), stop)
        positions = share.positions(tokens)
        if not 0 <= tokens.start <= stop or positions.stop > room:
            raise ValueError(
                f"part {name!r} has {len(table)} blocks of {size} tokens, "
                f"which don't hold the tokens from {tokens.start} up to {stop}"
            )
        if positions:
            self._check_ids(table, positions)
        return Placement(self, table, tokens)

    def _check_ids(self, table: BlockTable, positions: range) -> None:
        size = self.layout.block_tokens
        first = positions.start // size
        used = table[first : -(-positions.stop // size)]
        # In a ring, a window's last tokens may fill the front of the block whose back has its first tokens.
        if len(used) > 1 and used[0] == used[-1] and (positions.stop - 1) % size < positions.start % size:
            used = used[:-1]
        ordered = np.sort(used)
        if ordered[0] < 0 or ordered[-1] >= self.num_blocks:
            outside = np.flatnonzero((used < 0) | (used >= self.num_blocks))[0]
            raise ValueError(
                f"block {first + outside} of part {self.name!r} has the id {used[outside]}, "
                f"but the cache has {self.num_blocks:,} blocks"
            )
        if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
            raise ValueError(f"part {self.name!r} names the block {repeated[0]} twice")

    def record(self, after: Any) -> After:
        """Records the GPU work that a caller's `after` names now, for a transfer that is posted later."""
        if after is False or (after is None and self.device == "cpu"):
            return False
        return GpuMark(after, self.device)

    def spans(self, layers: range, patterns: Mapping[int, list[Pattern]]) -> list[crossdock.Span]:
        """Applies each layer's patterns. Layers have the model's numbers."""
        for tensors in self._movable[layers.start - self._first : layers.stop - self._first]:
            for tensor in tensors:
                tensor.require_in_place()
        return [
            self._spans[layer][plane].blocks(ids, size, stride, offset=offset, axes=axes)
            for layer in layers
            for plane, ids, size, stride, offset, axes in patterns[layer]
        ]

    def byte_view(self, layer: int, plane: int) -> Any:
        tensor, offset = self._planes[layer][plane]
        return tensor.bytes[offset:]

    def close(self) -> None:
        """Unregisters all of the worker's parts, and lets go of this part's tensors."""
        self.registrations.close()
        self._planes, self._spans, self._movable = {}, {}, []


def register(endpoint: crossdock.Endpoint, caches: Mapping[str, Cache]) -> dict[str, Part]:
    tensors = (tensor for cache in caches.values() for layer in cache._planes for tensor, _ in layer)
    registrations = Registrations(endpoint, tensors)
    return {name: Part(name, cache, registrations) for name, cache in caches.items()}


class Placement(NamedTuple):
    """Where one request lies in one part."""

    part: Part
    table: BlockTable
    tokens: range
