"""Re-sharding, as a pure function of two layouts.

Both sides list the same values in the same order, each by its own addresses, so the engine can copy one list
onto the other. For each layer and plane the order is: units of tokens that split no block on either side,
and within a unit, the target's own order. That order is part of the wire format.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossdock.kv._layout import Layout, Plane

Table = NDArray[np.int64]


class Cut(NamedTuple):
    """Bytes of one plane, the same in each layer: the arguments of `Span.blocks`, with a stride of 1."""

    plane: int
    offsets: Table
    size: int
    axes: list[tuple[int, int]]


@dataclass(frozen=True)
class Plan:
    """What one rank sends to another."""

    source: Layout
    target: Layout
    layers: range
    heads: range

    def layer_bytes(self, tokens: range) -> int:
        head_bytes = sum(plane.head_size * plane.itemsize for plane in self.source.planes)
        return len(tokens) * len(self.heads) * head_bytes

    def cuts(self, own: Layout, table: Table, tokens: range) -> list[Cut]:
        """`own` is the source or the target, and `table` the request's blocks there."""
        fused = bool(self.source.plane_stride and self.target.plane_stride)
        planes = len(own.planes)
        skipped_heads = self.heads.start - own.heads.start
        cuts = []
        for index in range(1 if fused else planes):
            plane = own.planes[index]
            strides, order = _strides(own, plane), _strides(self.target, self.target.planes[index])
            slowest_first = sorted(range(len(order)), key=lambda axis: -order[axis])
            for starts, length in _units(
                tokens, math.gcd(self.source.block_tokens, self.target.block_tokens)
            ):
                blocks, within = np.divmod(starts, own.block_tokens)
                offsets = table[blocks] * plane.block_stride + within * plane.token_stride
                counts = planes if fused else 1, length, len(self.heads), plane.head_size
                axes = [(counts[axis], strides[axis]) for axis in slowest_first]
                cuts.append(Cut(index, offsets + skipped_heads * plane.head_stride, plane.itemsize, axes))
        return cuts


def plan(source: Layout, target: Layout) -> Plan | None:
    """None if the target takes nothing from this source. The layouts must match."""
    layers, heads = overlap(source.layers, target.layers), overlap(source.heads, target.heads)
    # Of several ranks that hold a head, one sends it, and they share the targets out.
    chosen = source.replicas[(target.tp_rank - target.replicas.start) % len(source.replicas)]
    return Plan(source, target, layers, heads) if layers and heads and chosen == source.tp_rank else None


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _strides(layout: Layout, plane: Plane) -> tuple[int, int, int, int]:
    return layout.plane_stride, plane.token_stride, plane.head_stride, plane.dim_stride


def _units(tokens: range, unit: int) -> list[tuple[Table, int]]:
    """Where units start, and how long they are: a cut one, whole ones, and a cut one."""
    first = min(-(-tokens.start // unit) * unit, tokens.stop)
    last = max(tokens.stop // unit * unit, first)
    pieces = (
        (tokens.start, first, first - tokens.start),
        (first, last, unit),
        (last, tokens.stop, tokens.stop - last),
    )
    return [
        (np.arange(start, stop, step, dtype=np.int64), step) for start, stop, step in pieces if stop > start
    ]
