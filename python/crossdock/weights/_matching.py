"""Checks the contents of offers against a sink's tensors. Nothing in an offer is used before this."""

from collections.abc import Iterable

import numpy as np

from crossdock.weights._arrays import Integers
from crossdock.weights._inventory import Inventory
from crossdock.weights._offer import OFFSETS, START, TENSOR, Contents


class Matcher:
    """Remembers its results, because a rank's contents are the same in every version."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._names = list(inventory.numbers)
        self._shapes = inventory.columns([inventory.tensors[name].shape for name in self._names], 1)
        itemsizes = {slot.name: slot.dtype.itemsize for slot in inventory.slots}
        self._wanted = set(itemsizes) | {slot.name for slot, _ in inventory.tied}
        itemsizes |= {slot.name: slot.dtype.itemsize for slot, _ in inventory.tied}
        self._itemsizes = np.array([itemsizes.get(name, 1) for name in self._names], np.int64)
        self._numbers: dict[bytes, Integers] = {}
        self._tables: dict[Contents, Integers] = {}

    def table(self, contents: Contents) -> Integers:
        """The offered boxes of the sink's tensors, with the sink's numbers for them and its count of axes.

        Each box lies within its tensor, and its bytes lie within `contents.nbytes`.
        """
        if (table := self._tables.get(contents)) is None:
            table = self._tables[contents] = self._checked(self._translated(contents), contents.nbytes)
        return table

    def forget_all_but(self, kept: Iterable[Contents]) -> None:
        self._tables = {contents: self._tables[contents] for contents in kept}
        self._numbers = {contents.catalog: self._numbers[contents.catalog] for contents in self._tables}

    def _number_tensors(self, contents: Contents) -> Integers:
        """The sink's number for each tensor of the catalog, or -1 if the sink has no part of that tensor."""
        numbers = []
        for offered in contents.tensors():
            if offered.name not in self._wanted:
                numbers.append(-1)
                continue
            if offered != (own := self._inventory.tensors[offered.name]):
                raise ValueError(
                    f"{own.name!r} is {own.dtype} {list(own.shape)} in this sink, but an offer has it as "
                    f"{offered.dtype!r} {list(offered.shape)}"
                )
            numbers.append(self._inventory.numbers[own.name])
        return np.array(numbers, np.int64)

    def _translated(self, contents: Contents) -> Integers:
        if (numbers := self._numbers.get(contents.catalog)) is None:
            numbers = self._numbers[contents.catalog] = self._number_tensors(contents)
        offered = contents.table()
        if ((offered[TENSOR] < 0) | (offered[TENSOR] >= len(numbers))).any():
            raise ValueError("the offer is malformed: a box belongs to no tensor")
        tensors = numbers[offered[TENSOR]]
        if not (wanted := tensors >= 0).all():
            offered, tensors = offered[:, wanted], tensors[wanted]
        axes, shared = self._inventory.axes, min(self._inventory.axes, contents.axes)
        table = np.zeros((OFFSETS + 2 * axes, len(tensors)), np.int64)
        table[:OFFSETS], table[OFFSETS + axes :] = offered[:OFFSETS], 1
        table[TENSOR] = tensors
        table[OFFSETS : OFFSETS + axes][-shared:] = offered[OFFSETS : OFFSETS + contents.axes][-shared:]
        table[-shared:] = offered[-shared:]
        return table

    def _checked(self, table: Integers, nbytes: int) -> Integers:
        low, size = offsets_and_sizes(table)
        shape = self._shapes.take(table[TENSOR], axis=1)
        # Arithmetic may wrap only for a box that an earlier term has refused.
        fits = ((low >= 0) & (size >= 1) & (size <= shape - low)).all(axis=0)
        fits &= table[START] >= 0
        fits &= size.prod(axis=0) * self._itemsizes[table[TENSOR]] <= nbytes - table[START]
        if not fits.all():
            name = self._names[table[TENSOR, fits.argmin()]]
            raise ValueError(f"the offer is malformed: a box of {name!r} is out of range")
        self._require_ties(table)
        return table

    def _require_ties(self, table: Integers) -> None:
        """A sink fetches only one of two tied names, which is wrong if the source has two sets of values."""
        numbers = self._inventory.numbers
        for slot, first in self._inventory.tied:
            one, other = (table[START, table[TENSOR] == numbers[each.name]] for each in (slot, first))
            if len(one) and len(other) and not np.array_equal(one, other):
                raise ValueError(
                    f"{slot.name!r} is tied to {first.name!r} in this sink, but not in an offer; "
                    "leave one of them out of the sink"
                )


def offsets_and_sizes(table: Integers) -> tuple[Integers, Integers]:
    axes = (len(table) - OFFSETS) // 2
    return table[OFFSETS : OFFSETS + axes], table[OFFSETS + axes :]
