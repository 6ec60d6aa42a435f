"""Turns a plan's pieces into the spans of one read for each owner."""

import itertools
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from crossdock._native import Region, Remote, RemoteSpan, Span
from crossdock.weights._arrays import Integers
from crossdock.weights._matching import offsets_and_sizes
from crossdock.weights._offer import START
from crossdock.weights._plan import Pieces

_MAX_GRID_AXES = 4


class Targets(NamedTuple):
    """Where each of a sink's slots lies in this process. The arrays have a column for each slot."""

    regions: list[Region]
    region: Integers
    start: Integers
    itemsize: Integers
    low: Integers
    strides: Integers


class Read(NamedTuple):
    """One owner's part of some pieces. It is the same in every version, as it names no ticket."""

    selectors: list[Callable[[Remote], RemoteSpan]]
    targets: list[Span]


def dense_strides(size: Integers, itemsize: Integers) -> Integers:
    """The strides in bytes of contiguous boxes."""
    strides = np.empty_like(size)
    strides[-1] = itemsize
    for axis in range(len(size) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * size[axis]
    return strides


def grid(span: Any, starts: Integers, itemsize: int, size: Sequence[int], strides: Sequence[int]) -> Any:
    """Selects a box of `size` at each of `starts` from a local or remote span, in row-major order."""
    return _grid_selector(starts, itemsize, size, strides)(span)


def _grid_selector(
    starts: Integers, itemsize: int, size: Sequence[int], strides: Sequence[int]
) -> methodcaller:
    axes = [(count, stride) for count, stride in zip(size, strides, strict=True) if count > 1]
    run = itemsize
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    while len(axes) > _MAX_GRID_AXES:
        count, stride = axes.pop(0)
        starts = np.add.outer(starts, np.arange(count) * stride).ravel()
    return methodcaller("blocks", starts, run, 1, axes=axes)


def remote_ends(pieces: Pieces, targets: Targets) -> Integers:
    """Where each piece's last element ends in its owner's bytes."""
    starts, strides = _remote_places(pieces, itemsize := targets.itemsize[pieces.slot])
    ends: Integers = starts + ((pieces.size - 1) * strides).sum(axis=0) + itemsize
    return ends


def reads_by_owner(pieces: Pieces, targets: Targets) -> dict[int, Read]:
    """Pieces of one shape and the same strides share a span, as do all that are contiguous on both sides."""
    if not len(pieces.slot):
        return {}
    itemsize, size = targets.itemsize[pieces.slot], pieces.size
    remote_starts, remote_strides = _remote_places(pieces, itemsize)
    strides = targets.strides[:, pieces.slot]
    starts = targets.start[pieces.slot] + ((pieces.low - targets.low[:, pieces.slot]) * strides).sum(axis=0)
    dense = dense_strides(size, itemsize)
    lengths = dense[0] * size[0]
    strided = ((size > 1) & ((strides != dense) | (remote_strides != dense))).any(axis=0)
    keys = np.vstack([pieces.owner, targets.region[pieces.slot], itemsize, size, remote_strides, strides])
    keys[2:] *= strided
    order = np.lexsort(keys[::-1])
    keys = keys[:, order]
    edges = [0, *(np.flatnonzero(np.diff(keys).any(axis=0)) + 1).tolist(), len(order)]

    reads: dict[int, Read] = {}
    axes = len(size)
    for (first, stop), key in zip(itertools.pairwise(edges), keys[:, edges[:-1]].T.tolist(), strict=True):
        owner, region, element_bytes, *rest = key
        group, local = order[first:stop], targets.regions[region]
        sources, destinations = reads.setdefault(owner, Read([], []))
        if element_bytes:
            sources.append(_grid_selector(remote_starts[group], element_bytes, rest[:axes], rest[axes:-axes]))
            destinations.append(grid(local, starts[group], element_bytes, rest[:axes], rest[-axes:]))
        else:
            sources.append(methodcaller("segments", remote_starts[group], lengths[group]))
            destinations.append(local.segments(starts[group], lengths[group]))
    return reads


def _remote_places(pieces: Pieces, itemsize: Integers) -> tuple[Integers, Integers]:
    low, size = offsets_and_sizes(pieces.held)
    strides = dense_strides(size, itemsize)
    return pieces.held[START] + ((pieces.low - low) * strides).sum(axis=0), strides
