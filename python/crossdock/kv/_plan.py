"""Re-sharding, as a pure function of two layouts.

Both sides list the same values in the same order, each by its own addresses. The engine then copies one list
onto the other. Both sides must therefore compute the same order, which makes it part of the wire format.

A *unit* is a run of tokens that crosses no block's edge on either side. The order is by layer, then plane,
then unit. Within a unit, values are in the order of the target's memory. If both sides keep a layer's planes
in one tensor, the planes count as one more axis within a unit.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossdock.kv._layout import Layout, Plane

BlockTable = NDArray[np.int64]


class Pattern(NamedTuple):
    """Some bytes of one plane, which are the same in every layer, as arguments for `Span.blocks`."""

    plane: int
    ids: NDArray[np.int64]  # Each unit starts `offset + id * stride` bytes into the plane.
    size: int
    stride: int
    offset: int
    axes: list[tuple[int, int]]  # The count and the stride of each axis within a unit, slowest first.


@dataclass(frozen=True)
class Plan:
    """The layers and heads that one rank sends to another, for any request."""

    source: Layout
    target: Layout
    layers: range
    heads: range

    def layer_bytes(self, tokens: range) -> int:
        head_bytes = sum(plane.head_size * plane.itemsize for plane in self.source.planes)
        return len(tokens) * len(self.heads) * head_bytes

    def patterns(self, own: Layout, table: BlockTable, tokens: range) -> list[Pattern]:
        """Where the values lie on one side. `own` is `source` or `target`, and `table` is that side's."""
        planes_together = bool(self.source.plane_stride and self.target.plane_stride)
        num_planes = len(own.planes)
        skipped_heads = self.heads.start - own.heads.start
        units = _units(tokens, math.gcd(self.source.block_tokens, self.target.block_tokens))
        patterns = []
        for index in range(1 if planes_together else num_planes):
            plane = own.planes[index]
            strides, target_strides = _strides(own, plane), _strides(self.target, self.target.planes[index])
            slowest_first = sorted(range(len(strides)), key=lambda axis: -target_strides[axis])
            for starts, length in units:
                blocks, within = np.divmod(starts, own.block_tokens)
                offsets = table[blocks] * plane.block_stride + within * plane.token_stride
                counts = num_planes if planes_together else 1, length, len(self.heads), plane.head_size
                axes = [(counts[axis], strides[axis]) for axis in slowest_first]
                # With the widest stride, the engine can tell from the ids alone that no two units overlap.
                # With byte offsets for ids it would have to look at every run.
                stride = int(np.gcd.reduce(offsets)) or 1
                offset = skipped_heads * plane.head_stride
                patterns.append(Pattern(index, offsets // stride, plane.itemsize, stride, offset, axes))
        return patterns


def make_plan(source: Layout, target: Layout) -> Plan | None:
    """Returns None if the target takes nothing from this source. The layouts must pass `require_match`."""
    layers, heads = intersect(source.layers, target.layers), intersect(source.heads, target.heads)
    # Where several ranks hold a head, only one sends it to each target. They divide the targets evenly.
    chosen = source.replicas[(target.tp_rank - target.replicas.start) % len(source.replicas)]
    return Plan(source, target, layers, heads) if layers and heads and chosen == source.tp_rank else None


def intersect(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _strides(layout: Layout, plane: Plane) -> tuple[int, int, int, int]:
    return layout.plane_stride, plane.token_stride, plane.head_stride, plane.dim_stride


def _units(tokens: range, unit: int) -> list[tuple[NDArray[np.int64], int]]:
    """The starts and the length of a leading partial unit, of the whole units, and of a trailing one."""
    first = min(-(-tokens.start // unit) * unit, tokens.stop)
    last = max(tokens.stop // unit * unit, first)
    kinds = (
        (tokens.start, first, first - tokens.start),
        (first, last, unit),
        (last, tokens.stop, tokens.stop - last),
    )
    return [
        (np.arange(start, stop, step, dtype=np.int64), step) for start, stop, step in kinds if stop > start
    ]
