"""A batch above `max_tokens` travels in several rounds, whose rows are merged into those of one dispatch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from crossdock.ep._calls import Received
from crossdock.ep._communicator import Communicator
from crossdock.ep._handle import DispatchRecord, Routing

_UNKNOWN_STREAM = -1


@dataclass
class MergedRecord(DispatchRecord):
    """The record of all rounds together. Its `handle` holds everything else, for `record_of` to read back."""

    rounds: list[DispatchRecord] = field(default_factory=list)
    # For each round: the merged row of each of its rows. Padding goes to the row after the last.
    places: list[torch.Tensor] = field(default_factory=list)

    def use_current_stream(self, communicator: Communicator) -> None:
        """Keeps the allocator from reusing `places` while the current stream reads them."""
        communicator.use_current_stream(self)
        communicator.record_stream(*self.places)

    def merge_rows(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Merges a tensor of rows from each round. The padding is zero."""
        merged = parts[0].new_empty(self.rows + 1, *parts[0].shape[1:])
        # torch can't index every dtype of one byte.
        dtype = torch.uint8 if merged.itemsize == 1 else merged.dtype
        target = merged.view(dtype).zero_() if self.routing.align > 1 else merged.view(dtype)
        for part, places in zip(parts, self.places, strict=True):
            target[places] = part.view(dtype)
        return merged.resize_(
            self.rows, *merged.shape[1:]
        )  # A slice would be a view, which autograd restricts.

    def rows_of(self, index: int, merged: torch.Tensor) -> torch.Tensor:
        """One round's share of a tensor of merged rows."""
        return merged[self.places[index].clamp(max=self.rows - 1)]

    def split_tokens(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        return tensor.split_with_sizes([record.tokens for record in self.rounds])


def merge(communicator: Communicator, parts: Sequence[Received]) -> Received:
    """Orders the rows of exact dispatches as if each rank had sent its tokens in one."""
    first, rounds = parts[0], [part.record for part in parts]
    routing, ranks, device = first.record.routing, communicator.num_ranks, communicator.device
    counts = [sum(each) for each in zip(*(part.host_counts for part in parts), strict=True)]

    keys, order = torch.cat([_sort_keys(communicator, record) for record in rounds]).sort(stable=True)
    positions = torch.arange(len(keys), device=device)
    if routing.expand:
        padding = [0, *accumulate(-count % routing.align for count in counts)]
        starts = [start + skipped for start, skipped in zip([0, *accumulate(counts)], padding, strict=True)]
        offsets, rows = torch.tensor(starts, dtype=torch.int32, device=device), starts[-1]
        positions = (positions + torch.tensor(padding, device=device)[keys // ranks]).clamp(max=rows)
    else:
        offsets, rows = torch.stack([part.offsets for part in parts]).sum(0, dtype=torch.int32), len(keys)
    places = torch.empty_like(positions).scatter_(0, order, positions).int()

    sizes = [len(rounds), *(record.tokens for record in rounds), *(record.rows for record in rounds)]
    handle = torch.cat([places.new_tensor(sizes), *(record.handle for record in rounds), places])
    record = MergedRecord(
        routing,
        handle,
        sum(record.tokens for record in rounds),
        rows,
        True,
        communicator.membership,
        _UNKNOWN_STREAM,
        rounds=rounds,
        places=list(places.split_with_sizes([record.rows for record in rounds])),
    )

    def merged(name: str) -> torch.Tensor | None:
        tensors = [getattr(part, name) for part in parts]
        return None if tensors[0] is None else record.merge_rows(tensors)

    return Received(
        record,
        record.merge_rows([part.tokens for part in parts]),
        merged("scales"),
        places.new_tensor(counts),
        offsets,
        merged("topk_idx"),
        merged("topk_weights"),
        None,
        counts,
        False,
    )


def record_of(
    communicator: Communicator, routing: Routing, handle: torch.Tensor, tokens: int, rows: int, exact: bool
) -> DispatchRecord:
    """Makes the record of a dispatch again from its handle, which is all that an operator can return."""

    def plain(handle: torch.Tensor, tokens: int, rows: int) -> DispatchRecord:
        return DispatchRecord(routing, handle, tokens, rows, exact, communicator.membership, _UNKNOWN_STREAM)

    whole, words = plain(handle, tokens, rows), communicator.native_routing(routing).handle_words
    if len(handle) == words:
        return whole
    count = int(handle[0])
    sizes = handle[1 : 1 + 2 * count].tolist()
    _, *pieces = handle.split_with_sizes([1 + 2 * count, *[words] * count, *sizes[count:]])
    # A handle's views count from the start of its storage, so each needs one of its own.
    rounds = [plain(pieces[index].clone(), sizes[index], sizes[count + index]) for index in range(count)]
    return MergedRecord(**vars(whole), rounds=rounds, places=pieces[count:])


def _sort_keys(communicator: Communicator, record: DispatchRecord) -> torch.Tensor:
    """For each row: its expert, with `expand`, and its source as one number. Padding sorts last."""
    view, ranks = communicator.view_handle(record), communicator.num_ranks
    is_local, local_experts = view.is_local(), record.routing.num_experts // ranks
    keys = torch.arange(ranks, device=is_local.device)[:, None, None].expand_as(is_local)
    if record.routing.expand:
        keys = keys + view.experts().long() % local_experts * ranks
    rows = view.rows.long().where(is_local, record.rows).flatten()
    return keys.new_full((record.rows + 1,), local_experts * ranks).scatter_(0, rows, keys.flatten())[:-1]
