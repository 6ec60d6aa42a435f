"""The algorithm of each call, as a generator of rounds. The arguments have been checked.

An algorithm makes its tensors contiguous, copies those that overlap, and does the arithmetic. `_routing.py`
moves the data between the ranks.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from crossdock._runtime.copies import copy
from crossdock._runtime.tensors import may_overlap
from crossdock.distributed._operation import Round, Rounds
from crossdock.distributed._reductions import Reduction
from crossdock.distributed._routing import routing_for
from crossdock.distributed._tensors import (
    Scratch,
    apart_from,
    cloned,
    copy_back,
    empty_like,
    fill_from,
    readable,
    writable,
)

# If a rank would receive no more than this, it gets every rank's whole tensor and reduces them itself. A
# larger reduction is a reduce-scatter and then a gather.
_WHOLE_REDUCTION_BYTES = 1 << 20
_WHOLE_RELAYED_REDUCTION_BYTES = 256 << 10


def _split(tensor: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
    return tensor.view(-1).split_with_sizes(lengths)


class Algorithms:
    """The algorithms, as one rank of a group runs them."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self.routing = routing_for(rank, size)
        self.scratch = Scratch()
        self._whole_bytes = _WHOLE_RELAYED_REDUCTION_BYTES if self.routing.relays else _WHOLE_REDUCTION_BYTES

    def send(self, tensor: Tensor, rank: int) -> Rounds:
        yield Round({rank: readable(tensor)}, {})

    def recv(self, tensor: Tensor, rank: int) -> Rounds:
        target = writable(tensor)
        yield Round({}, {rank: target})
        copy_back(target, tensor)

    def broadcast(self, tensor: Tensor, root: int) -> Rounds:
        if root == self._rank:
            yield from self.routing.broadcast(readable(tensor), root)
        else:
            target = writable(tensor)
            yield from self.routing.broadcast(target, root)
            copy_back(target, tensor)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> Rounds:
        if root == self._rank:
            parts = [readable(tensor) for tensor in inputs]
            own = parts[root]
            yield from self.routing.scatter(own, parts, root)
            copy(cloned(own) if may_overlap(own, output) else own, output)
        else:
            target = writable(output)
            yield from self.routing.scatter(target, [], root)
            copy_back(target, output)

    def gather(
        self, outputs: Sequence[Tensor], tensor: Tensor, root: int | None, whole: Tensor | None = None
    ) -> Rounds:
        """Gathers to `root`, or to every rank if `root` is None. The outputs may be the parts of `whole`."""
        own = readable(tensor)
        sizes = [own.nbytes] * self._size
        if root is not None and root != self._rank:
            yield from self.routing.gather([], own, root, sizes)
            return
        targets = [writable(output) for output in outputs]
        in_place = targets[self._rank].data_ptr() == own.data_ptr()
        if not in_place and any(may_overlap(own, target) for target in targets):
            own = cloned(own)
        local = None if in_place else partial(fill_from, targets[self._rank], own)
        if root is None:
            yield from self.routing.all_gather(targets, own, whole, local)
        else:
            yield from self.routing.gather(targets, own, root, sizes, local)
        for target, output in zip(targets, outputs, strict=True):
            copy_back(target, output)

    def all_gather_single(self, output: Tensor, tensor: Tensor) -> Rounds:
        target = writable(output)
        yield from self.gather(_split(target, [tensor.numel()] * self._size), tensor, None, target)
        copy_back(target, output)

    def _swap_parts(self, targets: Sequence[Tensor], parts: Sequence[Tensor]) -> Rounds:
        return self.routing.all_to_all(
            targets, parts, partial(fill_from, targets[self._rank], parts[self._rank])
        )

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Rounds:
        targets = [writable(output) for output in outputs]
        parts = apart_from(targets, [readable(tensor) for tensor in inputs])
        yield from self._swap_parts(targets, parts)
        for target, output in zip(targets, outputs, strict=True):
            copy_back(target, output)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_lengths: Sequence[int], input_lengths: Sequence[int]
    ) -> Rounds:
        source, target = readable(tensor), writable(output)
        parts = _split(cloned(source) if may_overlap(source, target) else source, input_lengths)
        yield from self._swap_parts(_split(target, output_lengths), parts)
        copy_back(target, output)

    def _terms(self, own: Tensor, reduction: Reduction) -> tuple[list[Tensor], Tensor | None]:
        """Returns a term for each rank, of which all but `own` are scratch, and the reduction's spare."""
        needs_spare = reduction.needs_spare(self._size, own)
        terms = self.scratch.take(self._size - 1 + needs_spare, own)
        spare = terms.pop() if needs_spare else None
        terms.insert(self._rank, own)
        return terms, spare

    def _reduce_parts(self, parts: Sequence[Tensor], result: Tensor, reduction: Reduction) -> Rounds:
        """Sends each rank its item of `parts`, and reduces the items that this rank gets into `result`.

        This rank's own item has the shape of `result`.
        """
        own = parts[self._rank]
        terms, spare = self._terms(own, reduction)
        yield from self.routing.exchange(terms, parts)
        if own.data_ptr() != result.data_ptr() and may_overlap(own, result):
            terms[self._rank] = cloned(own)
        reduction.reduce(terms, self._rank, result, spare)

    def _even_parts(self, whole: Tensor) -> Sequence[Tensor]:
        bounds = [whole.numel() * rank // self._size for rank in range(self._size + 1)]
        return _split(whole, [end - start for start, end in pairwise(bounds)])

    def is_small(self, tensor: Tensor) -> bool:
        """Whether a reduction gathers the whole tensor, in one round."""
        return tensor.nbytes * (self._size - 1) <= self._whole_bytes

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction) -> Rounds:
        target = writable(output)
        parts = [readable(tensor).view(-1) for tensor in inputs]
        yield from self._reduce_parts(parts, target.view(-1), reduction)
        copy_back(target, output)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, reduction: Reduction) -> Rounds:
        yield from self.reduce_scatter(
            output, _split(readable(tensor), [output.numel()] * self._size), reduction
        )

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Rounds:
        whole = readable(tensor)
        if self.is_small(whole):
            terms = [whole] * self._size
            yield from self.routing.borrow_from_all(terms)
            spare = empty_like(whole) if reduction.needs_spare(self._size, whole) else None
            reduction.reduce(terms, self._rank, whole, spare)
        else:
            parts = self._even_parts(whole)
            yield from self._reduce_parts(parts, parts[self._rank], reduction)
            yield from self.routing.all_gather(parts, parts[self._rank], whole)
        copy_back(whole, tensor)

    def all_reduce_together(self, tensors: Sequence[Tensor], reduction: Reduction) -> Rounds:
        """Reduces tensors of one dtype as one, so that they share their messages."""
        whole = torch.cat([readable(tensor).view(-1) for tensor in tensors])
        yield from self.all_reduce(whole, reduction)
        for part, tensor in zip(_split(whole, [each.numel() for each in tensors]), tensors, strict=True):
            copy(part, tensor)

    def reduce(self, tensor: Tensor, root: int, reduction: Reduction) -> Rounds:
        """Only the root's tensor is written to."""
        whole, is_root = readable(tensor), root == self._rank
        if self._size == 2 or self.is_small(whole):
            terms, spare = self._terms(whole, reduction) if is_root else ([], None)
            yield from self.routing.gather(terms, whole, root, [whole.nbytes] * self._size)
            if is_root:
                reduction.reduce(terms, root, whole, spare)
        else:
            parts = self._even_parts(whole)
            result = parts[root] if is_root else torch.empty_like(parts[self._rank])
            yield from self._reduce_parts(parts, result, reduction)
            yield from self.routing.gather(parts, result, root, [part.nbytes for part in parts])
        if is_root:
            copy_back(whole, tensor)
