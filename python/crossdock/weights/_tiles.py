"""The tiles into which a delta divides a tensor, and their checksums. Both are part of the wire format.

Tiles are aligned in the whole tensor, so a source and a sink agree on them whatever their shardings. A tile
that crosses the edge of a source's box is filled up with zeros.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crossdock._runtime.tensors import is_torch_tensor
from crossdock.weights._arrays import Array, from_numpy, library_of, to_numpy

TILE_ELEMENTS = 1024
# Tensor parallelism nearly always cuts a matrix at multiples of this.
_TILE_EDGE = 32
# One odd multiplier for each 8 bytes of the largest tile.
_KEYS = np.frombuffer(hashlib.shake_128(b"crossdock.weights").digest(8 * TILE_ELEMENTS), "<i8") | 1


@functools.lru_cache(1024)
def tile_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Powers of two whose product is TILE_ELEMENTS. A matrix that is large enough has square tiles."""
    tile = [1] * len(shape)
    for limit in (_TILE_EDGE, TILE_ELEMENTS):
        for axis in reversed(range(len(shape))):
            while tile[axis] < min(shape[axis], limit) and math.prod(tile) < TILE_ELEMENTS:
                tile[axis] *= 2
    tile[-1] *= TILE_ELEMENTS // math.prod(tile)
    return tuple(tile)


class Box(NamedTuple):
    """The elements of a whole tensor from the index `low` up to the index `high`."""

    low: tuple[int, ...]
    high: tuple[int, ...]

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(high - low for low, high in zip(self.low, self.high, strict=True))

    def index_from(self, origin: Sequence[int]) -> tuple[slice, ...]:
        """Selects this box from an array whose first element is the whole tensor's `origin`."""
        return tuple(slice(low - at, high - at) for low, high, at in zip(*self, origin, strict=True))

    def cut(self, axis: int, low: int, high: int) -> "Box":
        before, after = slice(axis), slice(axis + 1, None)
        return Box((*self.low[before], low, *self.low[after]), (*self.high[before], high, *self.high[after]))

    def tiles(self, tile: Sequence[int]) -> "Box":
        """The tiles that this box touches, as a box in the grid of tiles."""
        return Box(
            tuple(low // edge for low, edge in zip(self.low, tile, strict=True)),
            tuple(-(-high // edge) for high, edge in zip(self.high, tile, strict=True)),
        )

    def bands(self, tile: Sequence[int], elements: int) -> list["Box"]:
        """Cuts the first axis longer than 1 between tiles, into boxes of about `elements` elements."""
        size = self.size
        if (total := math.prod(size)) <= max(elements, 1):
            return [self]
        axis = next(axis for axis, length in enumerate(size) if length > 1)
        step = max(1, elements * size[axis] // total // tile[axis]) * tile[axis]
        low, high = self.low[axis], self.high[axis]
        edges = [low, *range((low // step + 1) * step, high, step), high]
        return [self.cut(axis, start, stop) for start, stop in itertools.pairwise(edges)]


class Tiling:
    """Converts between the values of one box and a matrix with a row for each tile that the box touches."""

    def __init__(self, box: Box, tile: tuple[int, ...]) -> None:
        tiles = box.tiles(tile)
        self._grid, self._tile = tiles.size, tile
        self._padded = tuple(count * edge for count, edge in zip(self._grid, tile, strict=True))
        self._inside = box.index_from([low * edge for low, edge in zip(tiles.low, tile, strict=True)])

    def split(self, values: Array) -> Array:
        """Returns a copy."""
        if tuple(values.shape) != self._padded:
            padded = _zeros(self._padded, values)
            padded[self._inside] = values
            values = padded
        rows = _zeros((math.prod(self._grid), TILE_ELEMENTS), values)
        interleaved = self._interleaved(rows)
        interleaved[...] = values.reshape(interleaved.shape)
        return rows

    def join(self, rows: Array) -> Array:
        return self._interleaved(rows).reshape(self._padded)[self._inside]

    def _interleaved(self, rows: Array) -> Array:
        """Views the rows with the axes (tile, element within it) in place of each axis of the tensor."""
        axes = len(self._tile)
        order = [axis + half for axis in range(axes) for half in (0, axes)]
        shaped = rows.reshape(*self._grid, *self._tile)
        return shaped.permute(order) if is_torch_tensor(rows) else shaped.transpose(order)


def checksums(rows: Array) -> Array:
    """Hashes each 8 bytes of a tile with their position, and adds the results. Returns a numpy array.

    Each step is reversible, so any change within one word changes the sum.
    """
    words = rows.view(library_of(rows).int64)
    mixed = _high_halves(words)
    mixed ^= words
    mixed *= from_numpy(_KEYS[: words.shape[1]], rows)
    mixed ^= _high_halves(mixed)
    return to_numpy(mixed.sum(1))


def _high_halves(words: Array) -> Array:
    # torch has only signed words, whose shift copies the sign.
    halves = words >> 32
    halves &= 0xFFFFFFFF
    return halves


def _zeros(shape: tuple[int, ...], like: Array) -> Array:
    return like.new_zeros(shape) if is_torch_tensor(like) else np.zeros(shape, like.dtype)
