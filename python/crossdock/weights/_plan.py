"""Re-sharding, as a pure function of the boxes that a sink wants and the boxes that others hold.

Each wanted box is cut into a grid, along every edge of a held box that crosses it. A cell of that grid lies
either wholly inside or wholly outside each held box. So a cell with no owner is a gap, and any other cell is
read once, from one of its owners. Every step works on arrays, with a column for each box.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crossdock.weights._arrays import Integers
from crossdock.weights._inventory import Inventory
from crossdock.weights._matching import offsets_and_sizes
from crossdock.weights._offer import MAX_BUCKETS, TENSOR
from crossdock.weights._tiles import Box

MIN_BUCKET_BYTES = 256 << 10
# The most cells, or pairs of a wanted and a held box, that a plan may work through.
MAX_CELLS = 1 << 23


class Uncovered(ValueError):
    """The offers lack something that the sink wants. More offers may mend that."""


class Wanted(NamedTuple):
    """Boxes within a sink's slots, in the order of their slots and of their buckets."""

    slot: Integers
    bucket: Integers
    low: Integers
    size: Integers

    @staticmethod
    def of(inventory: Inventory, boxes: Sequence[tuple[int, int, Box]]) -> "Wanted":
        """Each item has a slot's number, a bucket and a box."""
        return Wanted(
            np.array([slot for slot, _, _ in boxes], np.int64),
            np.array([bucket for _, bucket, _ in boxes], np.int64),
            inventory.columns([box.low for _, _, box in boxes], 0),
            inventory.columns([box.size for _, _, box in boxes], 1),
        )

    def from_bucket(self, bucket: int) -> "Wanted":
        first = self.bucket.searchsorted(bucket)
        return Wanted(*(array[..., first:] for array in self))


class Pieces(NamedTuple):
    """Boxes that each lie within one slot and within one held box, in the order of their buckets."""

    slot: Integers
    bucket: Integers
    low: Integers
    size: Integers
    owner: Integers
    held: Integers  # For each piece, its owner's column of the table of boxes.

    def owner_numbers(self) -> list[int]:
        numbers: list[int] = np.bincount(self.owner).nonzero()[0].tolist()
        return numbers

    def in_buckets(self, first: int, stop: int) -> "Pieces":
        part = slice(*self.bucket.searchsorted([first, stop]))
        return Pieces(*(array[..., part] for array in self))


def make_buckets(inventory: Inventory) -> tuple[Wanted, list[int]]:
    """Cuts a sink's slots into buckets. Also returns where each bucket ends in the bytes that it offers."""
    bucket_bytes = max(MIN_BUCKET_BYTES, -(-inventory.nbytes // MAX_BUCKETS))
    boxes, last = [], -1
    ends: list[int] = []
    for number, slot in enumerate(inventory.slots):
        at = slot.start
        for band in slot.box.bands(slot.tile, bucket_bytes // slot.dtype.itemsize):
            if at // bucket_bytes != last:
                last = at // bucket_bytes
                ends.append(0)
            ends[-1] = at = at + math.prod(band.size) * slot.dtype.itemsize
            boxes.append((number, len(ends) - 1, band))
    return Wanted.of(inventory, boxes), ends


class _Axis(NamedTuple):
    """The cuts of all wanted boxes along one axis. Adding `shift` gives each box a range of its own."""

    cuts: Integers
    shift: Integers
    first: Integers  # For each wanted box, the index of its first cut,
    cells: Integers  # and the number of its cells along this axis.


def make_plan(
    inventory: Inventory, wanted: Wanted, tables: Sequence[Integers], priorities: Sequence[int], turn: int
) -> Pieces:
    """Each owner has a table from a `Matcher`, and a priority. Raises Uncovered if there is a gap.

    A piece goes to the owners of the highest priority that have it. They take turns, starting at `turn`.
    """
    held = np.concatenate(tables, axis=1)
    owner = np.repeat(np.arange(len(tables)), [table.shape[1] for table in tables])
    tensor_of_slot = np.array([inventory.numbers[slot.name] for slot in inventory.slots], np.int64)
    box, want, bounds = _intersect(held, wanted, tensor_of_slot[wanted.slot], len(inventory.numbers))
    axes, pair, cell = _cut(wanted, want, bounds)

    cells = np.prod([axis.cells for axis in axes], axis=0)
    cell_want, cell_index = _expand(cells)
    cell += (np.cumsum(cells) - cells)[want[pair]]
    low, size = np.empty((2, len(axes), len(cell_want)), np.int64)
    for number, axis in reversed(list(enumerate(axes))):
        cell_index, index = np.divmod(cell_index, axis.cells[cell_want])
        index += axis.first[cell_want]
        low[number] = axis.cuts[index] - axis.shift[cell_want]
        size[number] = axis.cuts[index + 1] - axis.cuts[index]

    owners = np.bincount(cell, minlength=len(cell_want))
    if not owners.all():
        gap = owners.argmin()
        slot = inventory.slots[wanted.slot[cell_want[gap]]]
        if inventory.numbers[slot.name] not in held[TENSOR]:
            raise Uncovered(f"no offer has {slot.name!r}")
        ranges = [f"{at}:{at + length}" for at, length in zip(low[:, gap], size[:, gap], strict=True)]
        raise Uncovered(f"no offer has [{', '.join(ranges[-len(slot.shape) :])}] of {slot.name!r}")

    candidates = box[pair]
    priority = np.array(priorities, np.int64)[owner[candidates]]
    chosen = candidates[_choose(cell, owners, owner[candidates], priority, size, turn)]
    return Pieces(
        wanted.slot[cell_want], wanted.bucket[cell_want], low, size, owner[chosen], held.take(chosen, axis=1)
    )


def _intersect(
    held: Integers, wanted: Wanted, tensors: Integers, num_tensors: int
) -> tuple[Integers, Integers, list[tuple[Integers, Integers]]]:
    """The held and the wanted box of each pair that overlaps, and the overlap's bounds on each axis."""
    counts = np.bincount(tensors, minlength=num_tensors)
    box, want = _expand(counts[held[TENSOR]])
    want += (np.cumsum(counts) - counts)[held[TENSOR]][box]
    bounds: list[tuple[Integers, Integers]] = []
    for held_low, held_size, low, size in zip(*offsets_and_sizes(held), wanted.low, wanted.size, strict=True):
        starts = np.maximum(held_low[box], low[want])
        stops = np.minimum((held_low + held_size)[box], (low + size)[want])
        bounds.append((starts, stops))
        if len(kept := np.flatnonzero(starts < stops)) < len(box):
            box, want, bounds = box[kept], want[kept], [(each[kept], other[kept]) for each, other in bounds]
    return box, want, bounds


def _cut(
    wanted: Wanted, want: Integers, bounds: list[tuple[Integers, Integers]]
) -> tuple[list[_Axis], Integers, Integers]:
    """Makes the grids. Lists each cell of each pair, as the pair's number and the cell's within its grid."""
    axes = []
    pair, cell = np.arange(len(want)), np.zeros(len(want), np.int64)
    for (starts, stops), low, size in zip(bounds, wanted.low, wanted.size, strict=True):
        base = np.cumsum(size + 1) - size - 1
        shift = base - low
        starts, stops = starts + shift[want], stops + shift[want]
        cuts = np.sort(np.concatenate([base, base + size, starts, stops]))
        cuts = cuts[np.diff(cuts, prepend=-1) > 0]
        first = cuts.searchsorted(base)
        axes.append(axis := _Axis(cuts, shift, first, cuts.searchsorted(base + size) - first))
        if len(cuts) > 2 * len(base):
            begin = cuts.searchsorted(starts)
            repeated, nth = _expand((cuts.searchsorted(stops) - begin)[pair])
            pair = pair[repeated]
            cell = cell[repeated] * axis.cells[want][pair] + (begin - first[want])[pair] + nth
    return axes, pair, cell


def _choose(
    cell: Integers, owners: Integers, owner: Integers, priority: Integers, size: Integers, turn: int
) -> Integers:
    """Picks one of the candidates for each cell. `owners` counts each cell's candidates."""
    if len(cell) == len(owners):
        chosen = np.empty_like(cell)
        chosen[cell] = np.arange(len(cell))
        return chosen
    order = np.lexsort((-priority, cell))
    first, priority = np.cumsum(owners) - owners, priority[order]
    best = np.add.reduceat(priority == np.repeat(priority[first], owners), first, dtype=np.int64)
    # The cells of one group of replicas are dealt out by size, so that each replica sends about as much.
    turns = np.empty_like(first)
    turns[np.lexsort((size.prod(axis=0), owner[order[first]]))] = np.arange(len(first))
    picked: Integers = order[first + (turns + turn) % best]
    return picked


def _expand(counts: Integers) -> tuple[Integers, Integers]:
    """For each `i`, and each `n` below `counts[i]`, lists `i` and `n`."""
    if (total := int(counts.sum())) > MAX_CELLS:
        raise ValueError(f"the offers cut this sink's shards into more than {MAX_CELLS:,} pieces")
    items = np.repeat(np.arange(len(counts)), counts)
    return items, np.arange(total) - (np.cumsum(counts) - counts)[items]
