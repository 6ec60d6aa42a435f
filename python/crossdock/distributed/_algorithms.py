"""What each call sends and receives. Arguments have been checked.

In each round of a collective every rank has a message for every other, even if it has no data for it. So any
two ranks that disagree on the call find out, and a rank that times out knows which ones are missing.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor

from crossdock._runtime.copies import copy
from crossdock.distributed._operation import Round, Rounds
from crossdock.distributed._reductions import Reduction
from crossdock.distributed._tensors import Scratch, cloned, overlap, put_back, readable, writable

# An all_reduce in which a rank receives no more than this saves a round: each reduces the whole.
_ONE_ROUND_BYTES = 256 << 10


def _cut(tensor: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
    return tensor.view(-1).split_with_sizes(lengths)


class Algorithms:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._others = [(rank + step) % size for step in range(1, size)]  # staggered, to spread the load
        self._nothing: dict[int, Tensor | None] = dict.fromkeys(self._others)
        self.scratch = Scratch()

    def _all(self, tensor: Tensor) -> dict[int, Tensor | None]:
        return dict.fromkeys(self._others, tensor)

    def _each(self, tensors: Sequence[Tensor]) -> dict[int, Tensor | None]:
        return {rank: tensors[rank] for rank in self._others}

    def send(self, tensor: Tensor, rank: int) -> Rounds:
        yield Round({rank: readable(tensor)}, {})

    def recv(self, tensor: Tensor, rank: int) -> Rounds:
        room = writable(tensor)
        yield Round({}, {rank: room})
        put_back(room, tensor)

    def barrier(self) -> Rounds:
        yield Round(self._nothing, self._nothing)

    def broadcast(self, tensor: Tensor, root: int) -> Rounds:
        if root == self._rank:
            yield Round(self._all(readable(tensor)), self._nothing)
        else:
            yield from self.scatter(tensor, [], root)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> Rounds:
        if root == self._rank:
            parts = [readable(tensor) for tensor in inputs]
            yield Round(self._each(parts), self._nothing)
            own = parts[root]
            copy(cloned(own) if overlap(own, output) else own, output)
        else:
            room = writable(output)
            yield Round(self._nothing, self._nothing | {root: room})
            put_back(room, output)

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int | None) -> Rounds:
        """With no root, every rank gathers."""
        own = readable(tensor)
        if root not in (None, self._rank):
            yield Round(self._nothing | {root: own}, self._nothing)
            return
        rooms = [writable(output) for output in outputs]
        in_place = rooms[self._rank].data_ptr() == own.data_ptr()
        if not in_place and any(overlap(own, room) for room in rooms):
            own = cloned(own)
        yield Round(
            self._all(own) if root is None else self._nothing,
            self._each(rooms),
            None if in_place else partial(copy, own, rooms[self._rank]),
        )
        for room, output in zip(rooms, outputs, strict=True):
            put_back(room, output)

    def all_gather_single(self, output: Tensor, tensor: Tensor) -> Rounds:
        room = writable(output)
        yield from self.gather(_cut(room, [tensor.numel()] * self._size), tensor, None)
        put_back(room, output)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_lengths: Sequence[int], input_lengths: Sequence[int]
    ) -> Rounds:
        source, room = readable(tensor), writable(output)
        parts = _cut(cloned(source) if overlap(source, room) else source, input_lengths)
        rooms = _cut(room, output_lengths)
        yield Round(self._each(parts), self._each(rooms), partial(copy, parts[self._rank], rooms[self._rank]))
        put_back(room, output)

    def _reduce(self, parts: Sequence[Tensor], result: Tensor, reduction: Reduction) -> Rounds:
        """Each rank gets its part from all. Ours has the result's shape."""
        own = parts[self._rank]
        needs_spare = reduction.needs_spare(self._size)
        terms = self.scratch.take(self._size - 1 + needs_spare, own)
        spare = terms.pop() if needs_spare else None
        terms.insert(self._rank, own)
        yield Round(self._each(parts), self._each(terms))
        if own.data_ptr() != result.data_ptr() and overlap(own, result):
            terms[self._rank] = cloned(own)
        reduction.fold(terms, self._rank, result, spare)

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction) -> Rounds:
        room = writable(output)
        yield from self._reduce([readable(tensor).view(-1) for tensor in inputs], room.view(-1), reduction)
        put_back(room, output)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, reduction: Reduction) -> Rounds:
        yield from self.reduce_scatter(
            output, _cut(readable(tensor), [output.numel()] * self._size), reduction
        )

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Rounds:
        whole = readable(tensor)
        if whole.nbytes * (self._size - 1) <= _ONE_ROUND_BYTES:
            yield from self._reduce([whole] * self._size, whole, reduction)
        else:
            bounds = [whole.numel() * rank // self._size for rank in range(self._size + 1)]
            parts = _cut(whole, [end - start for start, end in pairwise(bounds)])
            yield from self._reduce(parts, parts[self._rank], reduction)
            yield Round(self._all(parts[self._rank]), self._each(parts))
        put_back(whole, tensor)
