"""Re-sharding, as a pure function of two layouts.

Both sides list the same values in the same order, each by its own addresses. The engine then copies one list
onto the other. Both sides must therefore compute the same order, which makes it part of the wire format.

A *unit* is a run of tokens that lie side by side within one block, on both sides. The order is by layer, then
plane, then unit. Within a unit, values are in the order of the target's memory. If both sides keep a layer's
planes in one tensor, the planes count as one more axis within a unit.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossdock.kv._layout import LayerShape, Layout, Plane, group_layers, heads_of, intersect, replicas_of

BlockTable = NDArray[np.int64]
# Units of one length: where each starts, and that length.
_Units = tuple[range | NDArray[np.int64], int]


class Pattern(NamedTuple):
    """Some bytes of one plane, the same in every layer of a shape, as arguments for `Span.blocks`."""

    plane: int
    ids: NDArray[np.int64]  # Each unit starts `offset + id * stride` bytes into the plane.
    size: int
    stride: int
    offset: int
    axes: list[tuple[int, int]]  # The count and the stride of each axis within a unit, slowest first.


class _Grid(NamedTuple):
    """What the patterns of one plane, on one side, have in common for all requests."""

    plane_index: int
    plane: Plane
    offset: int  # Of the first head that moves.
    # As in `Pattern`, but the count of the token axis is 0. A unit's length takes its place.
    axes: list[tuple[int, int]]


class LayerGroup(NamedTuple):
    """Layers of one shape, and for each of their planes the heads that move."""

    layers: list[int]
    heads: list[range]
    source_grids: list[_Grid]
    target_grids: list[_Grid]


@dataclass(frozen=True)
class Plan:
    """The layers and heads that one rank sends to another, for any request."""

    source: Layout
    target: Layout
    layers: range
    groups: list[LayerGroup]
    # For each layer, and for one past the last, the bytes of a token in the layers before it.
    offsets: list[int]

    def token_bytes(self, layers: range) -> int:
        return self.offsets[layers.stop - self.layers.start] - self.offsets[layers.start - self.layers.start]

    def count(self, tokens: range) -> int:
        """How many of the tokens both ranks hold."""
        if self.source.tokens == self.target.tokens:
            return len(self.source.tokens.positions(tokens))
        return sum(len(starts) * length for starts, length in self._units(self.source, tokens))

    def patterns(self, own: Layout, table: BlockTable, tokens: range) -> dict[int, list[Pattern]]:
        """Where each layer's values lie on one side. `own` is `source` or `target`, with its `table`."""
        units = self._units(own, tokens)
        by_layer = {}
        for group in self.groups:
            patterns = []
            for index, plane, offset, grid in (
                group.source_grids if own == self.source else group.target_grids
            ):
                for starts, length in units:
                    ids, stride, skipped = _locate(starts, table, own.block_tokens, plane)
                    axes = [(count or length, step) for count, step in grid]
                    patterns.append(Pattern(index, ids, plane.itemsize, stride, offset + skipped, axes))
            by_layer.update(dict.fromkeys(group.layers, patterns))
        return by_layer

    def _units(self, own: Layout, tokens: range) -> list[_Units]:
        """The units of the tokens that both ranks hold, by their positions at `own`."""
        source, target = self.source.tokens, self.target.tokens
        unit = math.gcd(self.source.block_tokens, self.target.block_tokens)
        if source == target:
            return _split(source.positions(tokens), unit)
        unit = math.gcd(unit, *(share.interleave for share in (source, target) if share.size > 1))
        _, size, interleave = own.tokens
        units: list[_Units] = []
        for spaced, length in _split(tokens, unit):
            starts = _as_array(spaced)
            if (shared := starts[source.holds(starts) & target.holds(starts)]).size:
                units.append((shared // (interleave * size) * interleave + shared % interleave, length))
        return units


def make_plan(source: Layout, target: Layout) -> Plan | None:
    """Returns None if the target takes nothing from this source. The layouts must pass `require_match`."""
    if not source.tokens.overlaps(target.tokens):
        return None
    groups, sizes = [], {}
    for layers in group_layers(source, target):
        planes = source.shape(layers[0]).planes
        heads = [_heads_sent(plane, source, target.tp_rank, target.tp_size) for plane in planes]
        shapes = source.shape(layers[0]), target.shape(layers[0])
        grids = (_grids(side, side.shape(layers[0]), *shapes, heads) for side in (source, target))
        groups.append(LayerGroup(layers, heads, *grids))
        size = sum(len(sent) * plane.head_bytes for sent, plane in zip(heads, planes, strict=True))
        sizes.update(dict.fromkeys(layers, size))
    shared = intersect(source.layers, target.layers)
    offsets = [0, *itertools.accumulate(sizes[layer] for layer in shared)]
    return Plan(source, target, shared, groups, offsets) if offsets[-1] else None


def claimants_of(source: Layout, target: Layout) -> set[tuple[int, int]]:
    """The ranks that must claim an offer of the source, among all that hold the target's layers.

    They are those that take something from it. If none does, one rank claims anyway, to end the offer.
    """
    if not (groups := group_layers(source, target)):
        return set()
    planes = {plane.kv_heads: plane for layers in groups for plane in source.shape(layers[0]).planes}
    tp_ranks = [
        rank
        for rank in range(target.tp_size)
        if any(_heads_sent(plane, source, rank, target.tp_size) for plane in planes.values())
    ]
    shares = (target.tokens._replace(rank=rank) for rank in range(target.tokens.size))
    cp_ranks = [share.rank for share in shares if source.tokens.overlaps(share)]
    fallback = source.tp_rank % target.tp_size, source.tokens.rank % target.tokens.size
    return set(itertools.product(tp_ranks, cp_ranks)) or {fallback}


def _heads_sent(plane: Plane, source: Layout, tp_rank: int, tp_size: int) -> range:
    """The heads of a plane that the source sends to one rank of the other side."""
    # Where several ranks hold a head, only one sends it to each target. They divide the targets evenly.
    replicas = replicas_of(plane.kv_heads, source.tp_rank, source.tp_size)
    turn = tp_rank - replicas_of(plane.kv_heads, tp_rank, tp_size).start
    if replicas[turn % len(replicas)] != source.tp_rank:
        return range(0)
    return intersect(source.heads(plane), heads_of(plane.kv_heads, tp_rank, tp_size))


def _grids(
    own: Layout, shape: LayerShape, source: LayerShape, target: LayerShape, all_heads: list[range]
) -> list[_Grid]:
    """`shape` is that of `own`, and so is either `source` or `target`."""
    together = bool(source.plane_stride and target.plane_stride)
    grids = []
    for index, heads in enumerate(all_heads[:1] if together else all_heads):
        if heads:
            plane = shape.planes[index]
            counts = len(all_heads) if together else plane.rows, 0, len(heads), plane.head_size
            strides, target_strides = _strides(shape, index, together), _strides(target, index, together)
            slowest_first = sorted(range(len(strides)), key=lambda axis: -target_strides[axis])
            offset = (heads.start - own.heads(plane).start) * plane.head_stride
            grids.append(
                _Grid(index, plane, offset, [(counts[axis], strides[axis]) for axis in slowest_first])
            )
    return grids


def _locate(
    starts: range | NDArray[np.int64], table: BlockTable, block_tokens: int, plane: Plane
) -> tuple[NDArray[np.int64], int, int]:
    """Returns ids, a stride and an offset, such that each unit starts at `offset + id * stride` bytes.

    With the widest stride, the engine can tell from the ids alone that no two units overlap. With byte
    offsets for ids it would have to look at every run.
    """
    if isinstance(starts, range) and (len(starts) == 1 or starts.step == block_tokens):
        first, within = divmod(starts.start, block_tokens)
        return table[first : first + len(starts)], plane.block_stride or 1, within * plane.token_stride
    blocks, places = np.divmod(_as_array(starts), block_tokens)
    offsets = table[blocks] * plane.block_stride + places * plane.token_stride
    stride = int(np.gcd.reduce(offsets)) or 1
    return offsets // stride, stride, 0


def _as_array(starts: range | NDArray[np.int64]) -> NDArray[np.int64]:
    if isinstance(starts, range):
        return np.arange(starts.start, starts.stop, starts.step, dtype=np.int64)
    return starts


def _strides(shape: LayerShape, index: int, planes_together: bool) -> tuple[int, int, int, int]:
    plane = shape.planes[index]
    outer = shape.plane_stride if planes_together else plane.row_stride
    return outer, plane.token_stride, plane.head_stride, plane.dim_stride


def _split(tokens: range, unit: int) -> list[_Units]:
    """A leading partial unit, the whole units, and a trailing partial one."""
    first = min(-(-tokens.start // unit) * unit, tokens.stop)
    last = max(tokens.stop // unit * unit, first)
    kinds = (
        (tokens.start, first, first - tokens.start),
        (first, last, unit),
        (last, tokens.stop, tokens.stop - last),
    )
    return [(range(start, stop, step), step) for start, stop, step in kinds if stop > start]
