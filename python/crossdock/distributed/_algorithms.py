"""The algorithm of each call, as a generator of rounds. The process group has checked the arguments.

In each round of a collective, every rank sends a message to every other rank, even if it has no data for that
rank. Any two ranks that disagree on the call thus find out, and a rank that times out knows which ranks are
missing.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor

from crossdock._runtime.copies import copy
from crossdock._runtime.tensors import may_overlap
from crossdock.distributed._operation import Round, Rounds
from crossdock.distributed._reductions import Reduction
from crossdock.distributed._tensors import Scratch, cloned, copy_back, readable, writable

# If a rank would receive no more than this, an all_reduce takes one round, in which every rank reduces the
# whole tensor. A larger all_reduce is a reduce-scatter and then an all-gather.
_ONE_ROUND_BYTES = 256 << 10


def _split(tensor: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
    return tensor.view(-1).split_with_sizes(lengths)


class Algorithms:
    """The algorithms, as one rank of a group runs them."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        # Each rank starts with the next one, so that the ranks do not all send to rank 0 first.
        self._others = [(rank + step) % size for step in range(1, size)]
        self._no_data: dict[int, Tensor | None] = dict.fromkeys(self._others)
        self.scratch = Scratch()

    def _same_for_all(self, tensor: Tensor) -> dict[int, Tensor | None]:
        return dict.fromkeys(self._others, tensor)

    def _one_for_each(self, tensors: Sequence[Tensor]) -> dict[int, Tensor | None]:
        return {rank: tensors[rank] for rank in self._others}

    def send(self, tensor: Tensor, rank: int) -> Rounds:
        yield Round({rank: readable(tensor)}, {})

    def recv(self, tensor: Tensor, rank: int) -> Rounds:
        target = writable(tensor)
        yield Round({}, {rank: target})
        copy_back(target, tensor)

    def barrier(self) -> Rounds:
        yield Round(self._no_data, self._no_data)

    def broadcast(self, tensor: Tensor, root: int) -> Rounds:
        if root == self._rank:
            yield Round(self._same_for_all(readable(tensor)), self._no_data)
        else:
            yield from self.scatter(tensor, [], root)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> Rounds:
        if root == self._rank:
            parts = [readable(tensor) for tensor in inputs]
            yield Round(self._one_for_each(parts), self._no_data)
            own = parts[root]
            copy(cloned(own) if may_overlap(own, output) else own, output)
        else:
            target = writable(output)
            yield Round(self._no_data, self._no_data | {root: target})
            copy_back(target, output)

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int | None) -> Rounds:
        """Gathers to `root`, or to every rank if `root` is None."""
        own = readable(tensor)
        if root not in (None, self._rank):
            yield Round(self._no_data | {root: own}, self._no_data)
            return
        targets = [writable(output) for output in outputs]
        in_place = targets[self._rank].data_ptr() == own.data_ptr()
        if not in_place and any(may_overlap(own, target) for target in targets):
            own = cloned(own)
        yield Round(
            self._same_for_all(own) if root is None else self._no_data,
            self._one_for_each(targets),
            None if in_place else partial(copy, own, targets[self._rank]),
        )
        for target, output in zip(targets, outputs, strict=True):
            copy_back(target, output)

    def all_gather_single(self, output: Tensor, tensor: Tensor) -> Rounds:
        target = writable(output)
        yield from self.gather(_split(target, [tensor.numel()] * self._size), tensor, None)
        copy_back(target, output)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_lengths: Sequence[int], input_lengths: Sequence[int]
    ) -> Rounds:
        source, target = readable(tensor), writable(output)
        parts = _split(cloned(source) if may_overlap(source, target) else source, input_lengths)
        targets = _split(target, output_lengths)
        yield Round(
            self._one_for_each(parts),
            self._one_for_each(targets),
            partial(copy, parts[self._rank], targets[self._rank]),
        )
        copy_back(target, output)

    def _reduce(self, parts: Sequence[Tensor], result: Tensor, reduction: Reduction) -> Rounds:
        """Sends each rank its item of `parts`, and reduces the items that this rank gets into `result`.

        This rank's own item has the shape of `result`.
        """
        own = parts[self._rank]
        needs_spare = reduction.needs_spare(self._size)
        terms = self.scratch.take(self._size - 1 + needs_spare, own)
        spare = terms.pop() if needs_spare else None
        terms.insert(self._rank, own)
        yield Round(self._one_for_each(parts), self._one_for_each(terms))
        if own.data_ptr() != result.data_ptr() and may_overlap(own, result):
            terms[self._rank] = cloned(own)
        reduction.reduce(terms, self._rank, result, spare)

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction) -> Rounds:
        target = writable(output)
        yield from self._reduce([readable(tensor).view(-1) for tensor in inputs], target.view(-1), reduction)
        copy_back(target, output)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, reduction: Reduction) -> Rounds:
        yield from self.reduce_scatter(
            output, _split(readable(tensor), [output.numel()] * self._size), reduction
        )

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Rounds:
        whole = readable(tensor)
        if whole.nbytes * (self._size - 1) <= _ONE_ROUND_BYTES:
            yield from self._reduce([whole] * self._size, whole, reduction)
        else:
            bounds = [whole.numel() * rank // self._size for rank in range(self._size + 1)]
            parts = _split(whole, [end - start for start, end in pairwise(bounds)])
            yield from self._reduce(parts, parts[self._rank], reduction)
            yield Round(self._same_for_all(parts[self._rank]), self._one_for_each(parts))
        copy_back(whole, tensor)
