"""Makes and applies deltas. docs/internals/weights.md describes their format.

A sink keeps a patched tile only if its checksum is the source's. What a delta does not deliver, for whatever
reason, is read in full afterwards. So no result depends on the sink's having held the right base.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crossdock._native import Endpoint, Region, Remote, RemoteSpan
from crossdock.weights._arrays import Array, Integers, Memory, as_bits, from_numpy, to_numpy
from crossdock.weights._inventory import Inventory, Slot
from crossdock.weights._matching import offsets_and_sizes
from crossdock.weights._offer import FIRST_TILE
from crossdock.weights._owners import Owner, log
from crossdock.weights._plan import Pieces, Wanted
from crossdock.weights._store import Store
from crossdock.weights._tiles import TILE_ELEMENTS, Box, Tiling, checksums

# A delta has one entry for each tile, and then the changes of each tile in turn.
ENTRY = np.dtype([("start", "<i8"), ("checksum", "<i8"), ("changes", "<u2")])
# The count of a tile whose changes are left out, because so many values around it have changed.
_DENSE = 0xFFFF
# A source compares this many elements at a time. On the host, they stay in the processor's cache.
_HOST_STEP, _GPU_STEP = 1 << 19, 1 << 25
# A sink reads the changes to this many bytes at a time.
_GROUP_BYTES = 64 << 20

# Reads each owner's span. Returns the bytes of those that have not failed.
ReadAll = Callable[[dict[Owner, RemoteSpan]], dict[Owner, Any]]


def _change_dtype(slot: Slot) -> np.dtype[Any]:
    return np.dtype([("position", "<u2"), ("value", f"<i{slot.dtype.itemsize}")])


def _is_worth_it(slot: Slot, box: Box, nbytes: int) -> bool:
    """Whether so many bytes are at most half of the box's own."""
    return 2 * nbytes <= math.prod(box.size) * int(slot.dtype.itemsize)


def make_delta(endpoint: Endpoint, inventory: Inventory, old: Memory, new: Memory) -> Region:
    index = np.zeros(inventory.tiles, ENTRY)
    parts, nbytes = [index], index.nbytes
    step = _GPU_STEP if new.region.device.startswith("cuda") else _HOST_STEP
    for slot in inventory.slots:
        versions = [as_bits(slot.view_in(memory, slot.start)) for memory in (old, new)]
        first_tile, change = slot.first_tile, _change_dtype(slot)
        for band in slot.box.bands(slot.tile, step):
            tiling = Tiling(band, slot.tile)
            before, after = (tiling.split(values[band.index_from(slot.box.low)]) for values in versions)
            entries = index[first_tile : first_tile + len(after)]
            first_tile += len(after)
            changed = _nonzero((before != after).reshape(-1))
            if not _is_worth_it(slot, band, len(changed) * change.itemsize):
                entries["changes"] = _DENSE
                continue
            changes = np.empty(len(changed), change)
            tiles, changes["position"] = np.divmod(to_numpy(changed), TILE_ELEMENTS)
            changes["value"] = to_numpy(after.reshape(-1)[changed])
            entries["changes"] = counts = np.bincount(tiles, minlength=len(after))
            entries["start"] = nbytes + (np.cumsum(counts) - counts) * change.itemsize
            entries["checksum"] = checksums(after)
            parts.append(changes)
            nbytes += changes.nbytes
    region = endpoint.allocate(max(nbytes, 1))
    np.concatenate([part.view(np.uint8) for part in parts], out=np.asarray(region)[:nbytes])
    return region


def _nonzero(flags: Array) -> Array:
    if isinstance(flags, np.ndarray):
        return np.flatnonzero(flags)
    # On the host, numpy finds a few set flags many times as fast as torch does.
    return flags.nonzero()[:, 0] if flags.is_cuda else from_numpy(np.flatnonzero(flags.numpy()), flags)


@dataclass
class _Patch:
    """The part of a piece that is made of its source's whole tiles."""

    number: int
    slot: Slot
    bucket: int
    box: Box
    tiles: Integers  # Their numbers in the source's index.
    entries: Any = field(init=False)

    @property
    def change_bytes(self) -> Integers:
        lengths: Integers = self.entries["changes"].astype(np.int64) * _change_dtype(self.slot).itemsize
        return lengths


class DeltaReader:
    """Patches a store. `tick` is called between steps, and may raise."""

    def __init__(
        self, inventory: Inventory, store: Store, read_all: ReadAll, tick: Callable[[], None]
    ) -> None:
        self._inventory, self._store, self._read_all, self._tick = inventory, store, read_all, tick
        self._left: list[tuple[int, int, Box]] = []
        self._mismatched: list[str] = []

    def apply(self, owners: list[Owner], pieces: Pieces, base: int) -> Wanted:
        """Patches what it can of the pieces, which hold the version `base`. Returns what is left to read."""
        group: dict[Owner, list[_Patch]] = {}
        covered = 0
        for owner, patch in self._patches(owners, pieces, base):
            group.setdefault(owner, []).append(patch)
            covered += math.prod(patch.box.size) * patch.slot.dtype.itemsize
            if covered >= _GROUP_BYTES:
                self._apply_group(group)
                group, covered = {}, 0
        self._apply_group(group)
        if self._mismatched:
            log.warning(
                "a delta from version %d gave the wrong checksum for %r, so %d pieces are read in full",
                base,
                self._mismatched[0],
                len(self._mismatched),
            )
        return Wanted.of(self._inventory, sorted(self._left))

    def _patches(self, owners: list[Owner], pieces: Pieces, base: int) -> Iterator[tuple[Owner, _Patch]]:
        held_low, held_size = offsets_and_sizes(pieces.held)
        columns = [pieces.slot, pieces.bucket, pieces.owner, pieces.held[FIRST_TILE]]
        columns += [pieces.low, pieces.low + pieces.size, held_low, held_low + held_size]
        rows = zip(*(column.T.tolist() for column in columns), strict=True)
        for number, bucket, owner_number, first_tile, *corners in rows:
            self._tick()
            slot, owner = self._inventory.slots[number], owners[owner_number]
            low, high, *held_corners = (tuple(corner[-len(slot.shape) :]) for corner in corners)
            piece, held = Box(low, high), Box(*held_corners)
            inner, edges = _whole_tiles(piece, held, slot.tile)
            has_delta = owner.offer.delta is not None and owner.offer.delta.base == base
            if has_delta and inner is not None:
                tiles = _tile_numbers(inner.tiles(slot.tile), held.tiles(slot.tile))
                if _is_worth_it(slot, inner, len(tiles) * ENTRY.itemsize):
                    self._left += [(number, bucket, edge) for edge in edges]
                    yield owner, _Patch(number, slot, bucket, inner, tiles + first_tile)
                    continue
            self._left.append((number, bucket, piece))

    def _apply_group(self, group: dict[Owner, list[_Patch]]) -> None:
        sparse: dict[Owner, list[_Patch]] = {}
        for owner, patch, data in self._read(group, _entry_ranges):
            patch.entries = data.view(ENTRY)
            fits = patch.entries["changes"].max() <= TILE_ELEMENTS
            if fits and _is_worth_it(patch.slot, patch.box, int(patch.change_bytes.sum())):
                sparse.setdefault(owner, []).append(patch)
            else:
                self._leave(patch)
        for _, patch, data in self._read(sparse, lambda patch: (patch.entries["start"], patch.change_bytes)):
            self._tick()
            if not self._patch(patch, data.view(_change_dtype(patch.slot))):
                self._mismatched.append(patch.slot.name)
                self._leave(patch)

    def _read(
        self, group: dict[Owner, list[_Patch]], ranges_of: Callable[[_Patch], tuple[Integers, Integers]]
    ) -> Iterator[tuple[Owner, _Patch, Any]]:
        """Yields the bytes of each patch's ranges. The patches of an owner that fails are left."""
        ranges = {owner: [ranges_of(patch) for patch in patches] for owner, patches in group.items()}
        spans = {}
        for owner, each in ranges.items():
            if owner.error is None and owner.offer.delta:
                try:
                    starts, lengths = map(np.concatenate, zip(*each, strict=True))
                    spans[owner] = _joined(owner.open(owner.offer.delta.ticket, 0), starts, lengths)
                except ValueError as error:
                    owner.fail(error)
        received = self._read_all(spans)
        for owner, patches in group.items():
            at = 0
            for patch, (_, lengths) in zip(patches, ranges[owner], strict=True):
                if owner in received:
                    yield owner, patch, received[owner][at : (at := at + int(lengths.sum()))]
                else:
                    self._leave(patch)

    def _patch(self, patch: _Patch, changes: Any) -> bool:
        """Returns whether the result has the source's checksums. If not, the store is unchanged."""
        positions = changes["position"].astype(np.int64)
        if (positions >= TILE_ELEMENTS).any():
            return False
        positions += np.repeat(np.arange(len(patch.tiles)) * TILE_ELEMENTS, patch.entries["changes"])
        values = as_bits(self._store.view(patch.number))[patch.box.index_from(patch.slot.box.low)]
        tiling = Tiling(patch.box, patch.slot.tile)
        rows = tiling.split(values)
        rows.reshape(-1)[from_numpy(positions, rows)] = from_numpy(changes["value"].copy(), rows)
        if not np.array_equal(checksums(rows), patch.entries["checksum"]):
            return False
        if len(changes):
            values[...] = tiling.join(rows)
        return True

    def _leave(self, patch: _Patch) -> None:
        self._left.append((patch.number, patch.bucket, patch.box))


def _entry_ranges(patch: _Patch) -> tuple[Integers, Integers]:
    return patch.tiles * ENTRY.itemsize, np.full(len(patch.tiles), ENTRY.itemsize)


def _joined(remote: Remote, starts: Integers, lengths: Integers) -> RemoteSpan:
    """Joins adjacent ranges, because a transport spends bytes and time on each."""
    firsts = np.flatnonzero(np.append(True, starts[1:] != (starts + lengths)[:-1]))
    return remote.segments(starts[firsts], np.add.reduceat(lengths, firsts))


def _whole_tiles(piece: Box, held: Box, tile: tuple[int, ...]) -> tuple[Box | None, list[Box]]:
    """Splits a piece into the box of the held tiles that lie wholly within it, and the edges around that."""
    edges = []
    for axis, edge in enumerate(tile):
        low, high = piece.low[axis], piece.high[axis]
        start = low if low == held.low[axis] else low + -low % edge
        stop = high if high == held.high[axis] else high - high % edge
        if start >= stop:
            return None, []
        edges += [piece.cut(axis, *ends) for ends in ((low, start), (stop, high)) if ends[0] < ends[1]]
        piece = piece.cut(axis, start, stop)
    return piece, edges


def _tile_numbers(part: Box, grid: Box) -> Integers:
    """The row-major numbers within a grid of the tiles in a part of it."""
    numbers = np.zeros(1, np.int64)
    for index, size in zip(part.index_from(grid.low), grid.size, strict=True):
        numbers = np.add.outer(numbers * size, np.arange(index.start, index.stop)).ravel()
    return numbers
