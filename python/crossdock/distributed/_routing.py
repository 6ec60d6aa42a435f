"""Which ranks exchange which messages, for each way in which a collective moves data.

Every collective begins with rounds in which each rank hears from every other, directly or through others. So
no rank can finish a call on which two ranks disagree. All tensors here are contiguous.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from crossdock.distributed._operation import Round, Rounds
from crossdock.distributed._tensors import as_bytes, empty_like

# A round of `Relayed` has fewer than this many sends. Groups of up to this size are `Direct`.
RADIX = 8
# A block is the data that one rank has for one other. From this size on, a block goes straight to its target,
# because relaying it would cost more than a message of its own.
_DIRECT_BLOCK_BYTES = 1 << 20
_WHOLE_BROADCAST_BYTES = 64 << 10

LocalWork = Callable[[], None] | None


def _levels(size: int) -> Iterator[range]:
    """Yields, for each digit of a distance between ranks, the distances that have only that digit set."""
    stride = 1
    while stride < size:
        yield range(stride, min(RADIX * stride, size), stride)
        stride *= RADIX


def neighbours(rank: int, size: int) -> list[int]:
    """The ranks with which a rank exchanges messages in any collective. The relation is symmetric."""
    steps = [step for level in _levels(size) for step in level]
    return sorted({(rank + sign * step) % size for step in steps for sign in (1, -1)})


class Direct:
    """For small groups: in each round, every rank sends to every other, even if it has no data for that rank.

    `sizes` are the bytes of each rank's block, and are the same on every rank. No method moves a rank's block
    to that rank itself. `local` may do so, and runs while messages are in flight if that is possible.
    """

    relays = False

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        # Each rank starts with the next one, so that the ranks do not all send to rank 0 first.
        self._others = [(rank + step) % size for step in range(1, size)]
        self._no_data: dict[int, Tensor | None] = dict.fromkeys(self._others)

    def _one_for_each(self, tensors: Sequence[Tensor]) -> dict[int, Tensor | None]:
        return {rank: tensors[rank] for rank in self._others}

    def barrier(self) -> Rounds:
        yield Round(self._no_data, self._no_data)

    def monitored_barrier(self) -> Rounds:
        """A barrier in which at least rank 0 waits for each rank's own message."""
        return self.barrier()

    def broadcast(self, tensor: Tensor, root: int) -> Rounds:
        if root == self._rank:
            yield Round(dict.fromkeys(self._others, tensor), self._no_data)
        else:
            yield Round(self._no_data, self._no_data | {root: tensor})

    def scatter(self, target: Tensor, parts: Sequence[Tensor], root: int) -> Rounds:
        if root == self._rank:
            yield Round(self._one_for_each(parts), self._no_data)
        else:
            yield Round(self._no_data, self._no_data | {root: target})

    def gather(
        self, targets: Sequence[Tensor], own: Tensor, root: int, sizes: Sequence[int], local: LocalWork = None
    ) -> Rounds:
        if root == self._rank:
            yield Round(self._no_data, self._one_for_each(targets), local)
        else:
            yield Round(self._no_data | {root: own}, self._no_data)

    def all_gather(
        self, targets: Sequence[Tensor], own: Tensor, whole: Tensor | None = None, local: LocalWork = None
    ) -> Rounds:
        """If the targets are the parts of one tensor, that is `whole`, and `local` puts `own` into it."""
        yield Round(dict.fromkeys(self._others, own), self._one_for_each(targets), local)

    def borrow_from_all(self, terms: list[Tensor]) -> Rounds:
        """Gathers this rank's item of `terms` to all, and replaces the other items with tensors like it."""
        own = dict.fromkeys(self._others, terms[self._rank])
        yield Round(own, own, None, terms)

    def all_to_all(
        self, targets: Sequence[Tensor], parts: Sequence[Tensor], local: LocalWork = None
    ) -> Rounds:
        """Only the two ranks of a pair know its block's size, so no third rank could relay the block."""
        yield Round(self._one_for_each(parts), self._one_for_each(targets), local)

    def exchange(self, targets: Sequence[Tensor], parts: Sequence[Tensor]) -> Rounds:
        """An `all_to_all` in which the parts have the same sizes on every rank."""
        return self.all_to_all(targets, parts)


class Relayed(Direct):
    """For large groups: Bruck's algorithms, which take one round for each digit of the group's size.

    In a round, a rank sends to the ranks that lie that level's distances below it, and receives from those
    above it. Blocks are passed on unchanged, so a reduction still gets every rank's own term.
    """

    relays = True

    def _at(self, distance: int) -> int:
        return (self._rank + distance) % self._size

    def barrier(self) -> Rounds:
        for level in _levels(self._size):
            yield Round({self._at(-step): None for step in level}, {self._at(step): None for step in level})

    def monitored_barrier(self) -> Rounds:
        if self._rank:
            yield Round({0: None}, {0: None})
        else:
            yield Round({}, self._no_data)
            yield Round(self._no_data, {})

    def broadcast(self, tensor: Tensor, root: int) -> Rounds:
        if tensor.nbytes <= _WHOLE_BROADCAST_BYTES:
            below = (root - self._rank) % self._size
            for level in _levels(self._size):
                yield Round(
                    {
                        self._at(-step): tensor if below < min(level.step, self._size - step) else None
                        for step in level
                    },
                    {self._at(step): tensor if 0 <= below - step < level.step else None for step in level},
                )
            return
        # A tree gives each rank one part, and an all-gather follows. The root sends the tensor twice in all.
        yield from self.barrier()
        whole, place = as_bytes(tensor), (self._rank - root) % self._size
        bounds = [len(whole) * index // self._size for index in range(self._size + 1)]

        def parts(first: int, count: int) -> Tensor:
            return whole[bounds[first] : bounds[min(first + count, self._size)]]

        for level in reversed(list(_levels(self._size))):
            stride = level.step
            if (step := place % (RADIX * stride)) == 0:
                children = [step for step in level if place + step < self._size]
                yield Round({self._at(step): parts(place + step, stride) for step in children}, {})
            elif step % stride == 0:
                yield Round({}, {self._at(-step): parts(place, stride)})
        yield from self._fill(whole, bounds, place, first_is_full=True)

    def scatter(self, target: Tensor, parts: Sequence[Tensor], root: int) -> Rounds:
        is_root, nbytes = root == self._rank, target.nbytes
        if nbytes < _DIRECT_BLOCK_BYTES:
            yield from self._relay(
                self._one_for_each(parts) if is_root else {},
                {} if is_root else {root: target},
                lambda source, _: nbytes if source == root else 0,
                target.device,
            )
        else:
            yield from self.barrier()
            yield Round(self._one_for_each(parts), {}) if is_root else Round({}, {root: target})

    def gather(
        self, targets: Sequence[Tensor], own: Tensor, root: int, sizes: Sequence[int], local: LocalWork = None
    ) -> Rounds:
        is_root = root == self._rank
        if max(sizes) < _DIRECT_BLOCK_BYTES:
            if local:
                local()
            yield from self._relay(
                {} if is_root else {root: own},
                self._one_for_each(targets) if is_root else {},
                lambda source, target: sizes[source] if target == root else 0,
                own.device,
            )
        else:
            yield from self.barrier()
            yield Round({}, self._one_for_each(targets), local) if is_root else Round({root: own}, {})

    def all_gather(
        self, targets: Sequence[Tensor], own: Tensor, whole: Tensor | None = None, local: LocalWork = None
    ) -> Rounds:
        sizes = [target.nbytes for target in targets]
        bounds = [0, *accumulate(sizes)]
        if local:
            local()
        if whole is not None:
            yield from self._fill(as_bytes(whole), bounds, self._rank)
            return
        buffer = own.new_empty(bounds[-1], dtype=torch.uint8)
        blocks = buffer.split_with_sizes(sizes)
        blocks[self._rank].copy_(as_bytes(own))
        yield from self._fill(buffer, bounds, self._rank)
        for rank in self._others:
            as_bytes(targets[rank]).copy_(blocks[rank])

    def borrow_from_all(self, terms: list[Tensor]) -> Rounds:
        for rank in self._others:
            terms[rank] = empty_like(terms[rank])
        return self.all_gather(terms, terms[self._rank])

    def exchange(self, targets: Sequence[Tensor], parts: Sequence[Tensor]) -> Rounds:
        sizes = [part.nbytes for part in parts]
        if max(sizes) >= _DIRECT_BLOCK_BYTES:
            return self.all_to_all(targets, parts)
        return self._relay(
            self._one_for_each(parts),
            self._one_for_each(targets),
            lambda _, target: sizes[target],
            parts[0].device,
        )

    def _fill(self, whole: Tensor, bounds: Sequence[int], place: int, first_is_full: bool = False) -> Rounds:
        """An all-gather in place. This rank has the block at `place`, and the next rank has the next.

        With `first_is_full`, the rank at place 0 has every block already, and its tensor is only read.
        """
        size = self._size

        def pieces(first: int, count: int, receiver: int) -> list[Tensor | None]:
            """Returns a run of blocks, as two pieces if it wraps around the end."""
            if first_is_full and receiver % size == 0:
                return [None]
            first %= size
            head = whole[bounds[first] : bounds[min(first + count, size)]]
            return [head, whole[: bounds[first + count - size]]] if first + count > size else [head]

        for level in _levels(size):
            sends, receives = {}, {}
            for step in level:
                count = min(level.step, size - step)
                sends[self._at(-step)] = pieces(place, count, place - step)
                receives[self._at(step)] = pieces(place + step, count, place)
            for index in (0, 1):
                yield Round(
                    {rank: run[index] for rank, run in sends.items() if index < len(run)},
                    {rank: run[index] for rank, run in receives.items() if index < len(run)},
                )

    def _relay(
        self,
        parts: Mapping[int, Tensor | None],
        targets: Mapping[int, Tensor | None],
        size_of: Callable[[int, int], int],
        device: torch.device,
    ) -> Rounds:
        """Moves blocks between any ranks. `size_of` gives a block's bytes, from its source and its target.

        A block is known by the distance from its target up to its source. Each level takes the block down by
        one digit of that distance, so a rank always holds one block of each distance.
        """
        size, nothing = self._size, torch.empty(0, dtype=torch.uint8, device=device)
        held = [nothing] * size
        for rank, part in parts.items():
            if part is not None:
                held[(self._rank - rank) % size] = as_bytes(part)
        for level in _levels(size):
            period = RADIX * level.step
            sends, receives = {}, {}
            for step in level:
                moved = [
                    distance
                    for first in range(step, size, period)
                    for distance in range(first, min(first + level.step, size))
                ]
                sends[self._at(-step)] = torch.cat([held[distance] for distance in moved])
                sizes = [
                    size_of(self._at(distance % period), self._at(distance % period - distance))
                    for distance in moved
                ]
                receives[self._at(step)] = arriving = nothing.new_empty(sum(sizes))
                for distance, block in zip(moved, arriving.split_with_sizes(sizes), strict=True):
                    held[distance] = block
            yield Round(sends, receives)
        for rank, target in targets.items():
            if target is not None:
                as_bytes(target).copy_(held[(rank - self._rank) % size])


def routing_for(rank: int, size: int) -> Direct:
    return (Direct if size <= RADIX else Relayed)(rank, size)
