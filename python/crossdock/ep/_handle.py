"""What a dispatch records for its combines and for its backward pass."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from crossdock import _native


class Routing(NamedTuple):
    """The routing of one dispatch and its combines. engine/ep/options.h describes the fields."""

    num_experts: int
    top_k: int
    max_tokens: int
    expand: bool
    align: int = 1
    slabs: bool = False


class NativeRouting(NamedTuple):
    """A `Routing` as the engine takes it, with the layout of its handle."""

    routing: _native.ExpertRouting
    handle_words: int
    handle_views: dict[str, Any]  # The arguments of `as_strided` for each field.


@dataclass
class DispatchRecord:
    """Everything that the combines of one dispatch need."""

    routing: Routing
    handle: torch.Tensor  # The words that the dispatch has filled in, on the group's device.
    tokens: int  # How many this rank sent.
    rows: int  # How many the outputs hold.
    exact: bool
    membership: object  # The `Communicator.membership` of the dispatch.
    stream: int  # The stream on which `handle` was allocated.
    most_tokens: int = -1  # The most that any rank sent, if the host has learnt that.


class HandleView:
    """Reads a dispatch's handle as tensors, without waiting for the device.

    An entry is one of a token's top-k choices. Tensors of entries are indexed by source rank, token and k.
    """

    def __init__(self, record: DispatchRecord, views: dict[str, Any], rank: int) -> None:
        self._record, self._views, self._rank = record, views, rank

    @property
    def tokens_per_rank(self) -> torch.Tensor:
        """How many tokens each source rank has dispatched."""
        return self._field("tokens", torch.int32)

    @property
    def rows(self) -> torch.Tensor:
        """The row at which each entry arrived. Only the entries for this rank's experts have one."""
        return self._field("rows", torch.int32)

    @property
    def weights(self) -> torch.Tensor:
        return self._field("weights", torch.float32)

    @property
    def own_experts(self) -> torch.Tensor:
        """The ids that this rank has dispatched."""
        return self._own("experts", torch.int16)

    @property
    def own_weights(self) -> torch.Tensor:
        return self._own("weights", torch.float32)

    def experts(self) -> torch.Tensor:
        """Each entry's expert, or -1 beyond the source's last token."""
        return self._field("experts", torch.int16).masked_fill(self._is_beyond_tokens(), -1)

    def is_local(self) -> torch.Tensor:
        """Whether each entry is for one of this rank's experts."""
        return self._is_elsewhere().logical_not_()

    def entries_by_row(self) -> torch.Tensor:
        """For each received row and each k: whether the row serves its token's kth entry."""
        is_elsewhere, rows, top_k = self._is_elsewhere(), self._record.rows, self._record.routing.top_k
        # The entries for other ranks are all scattered into one extra row, which is then dropped.
        targets = self.rows.long().masked_fill_(is_elsewhere, rows).flatten(0, 1)
        return is_elsewhere.new_zeros(rows + 1, top_k).scatter_(0, targets, True)[:-1]

    def _is_elsewhere(self) -> torch.Tensor:
        experts = self._field("experts", torch.int16)
        ranks = experts.div(self._record.routing.num_experts // experts.shape[0], rounding_mode="floor")
        return (ranks != self._rank).logical_or_(self._is_beyond_tokens())

    def _is_beyond_tokens(self) -> torch.Tensor:
        """Broadcasts over the entries. Those that it marks hold no defined values."""
        tokens, (_, most_tokens, _) = self.tokens_per_rank, self._views["experts"][0]
        return (torch.arange(most_tokens, device=tokens.device) >= tokens[:, None])[..., None]

    def _own(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        (_, _, top_k), (rank_stride, *strides), offset = self._views[name]
        shape = self._record.tokens, top_k
        return self._record.handle.view(dtype).as_strided(shape, strides, offset + self._rank * rank_stride)

    def _field(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        return self._record.handle.view(dtype).as_strided(*self._views[name])
