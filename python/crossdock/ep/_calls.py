"""One dispatch or combine, in terms of tensors that have been checked. It knows nothing of autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum

import torch

from crossdock import _native
from crossdock._tensors import name_of
from crossdock.ep._rank import Rank, Route, Routing

SCALE_CHANNELS = 128


class Quantize(IntEnum):
    """To FP8: with float scales; with those raised to powers of two; and with those as one byte each."""

    NO = 0
    PLAIN = 1
    ROUNDED = 2
    PACKED = 3


@dataclass(frozen=True)
class Arrival:
    route: Route
    tokens: torch.Tensor
    scales: torch.Tensor | None
    counts: torch.Tensor
    offsets: torch.Tensor
    topk_idx: torch.Tensor | None
    topk_weights: torch.Tensor | None
    origins: torch.Tensor | None  # each row's index among its sender's tokens
    host_counts: list[int]  # empty unless the call was exact
    overflowed: bool


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class _Flight:
    """A call between its halves. If it is interrupted or dropped there, the group fails on every rank."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self.membership, self.open = rank, rank.membership, False

    @contextmanager
    def half(self, last: bool) -> Iterator[None]:
        if self.membership is not self.rank.membership:
            raise ValueError("this call is stale: it was sent before rejoin()")
        if last and not self.open:
            raise ValueError("this call is over: it has been waited for, or its wait has raised before")
        self.open = True
        try:
            yield
        except (ValueError, _native.Error):  # nothing has been done, or the group has failed already
            self.open = last
            raise
        except BaseException:
            self.abandon()
            raise
        self.open = not last

    def abandon(self) -> None:
        if self.open and self.membership is self.rank.membership:
            self.open = False
            with suppress(_native.Error):
                self.rank.native.abandon(self.rank.enter())

    __del__ = abandon


class Dispatch:
    """Making it sends. engine/ep/experts.h describes the options."""

    def __init__(
        self,
        rank: Rank,
        routing: Routing,
        x: torch.Tensor,
        experts: torch.Tensor,
        weights: torch.Tensor | None,
        *,
        exact: bool,
        fused: bool,
        quantize: Quantize = Quantize.NO,
        scales: torch.Tensor | None = None,
        rows: int | None = None,
        may_overflow: bool = False,
        row_weights: bool = False,
        keeps_weights: bool = False,
        origins: bool = False,
        ranges: torch.Tensor | None = None,
        waits: torch.Tensor | None = None,
        sms: int = 0,
    ) -> None:
        x, experts = x.contiguous(), experts.long().contiguous()
        weights = None if weights is None else weights.float().contiguous()
        scales = None if scales is None else scales.contiguous()
        self._rank, self._routing, self._exact = rank, routing, exact
        self._row_weights, self._keeps_weights, self._origins = row_weights, keeps_weights, origins
        self._count, self._width = x.shape
        self._dtype = torch.float8_e4m3fn if quantize else x.dtype
        self._scale_form = None if scales is None else (scales.dtype, scales.shape[1])
        if quantize:
            groups = -(-self._width // SCALE_CHANNELS)
            packed = quantize == Quantize.PACKED
            self._scale_form = (torch.int32, groups // 4) if packed else (torch.float32, groups)

        prepared, local_experts = rank.prepare(routing), routing.num_experts // rank.ranks
        self._handle = rank.empty(torch.int32, prepared.handle_words)
        self._counts = rank.empty(torch.int32, local_experts)
        self._offsets = rank.empty(torch.int32, (local_experts if routing.expand else rank.ranks) + 1)
        dtype = "byte" if x.dtype.itemsize == 1 else name_of(x.dtype)
        tokens = _native.ExpertTokens(prepared.native, self._count, self._width, dtype, quantize, exact)
        tokens.x, tokens.experts, tokens.weights = x.data_ptr(), experts.data_ptr(), _address(weights)
        tokens.scales, tokens.scale_words = _address(scales), 0 if scales is None else scales.shape[1]
        tokens.handle, tokens.counts = self._handle.data_ptr(), self._counts.data_ptr()
        tokens.offsets, tokens.ranges, tokens.waits = (
            self._offsets.data_ptr(),
            _address(ranges),
            _address(waits),
        )
        tokens.rows, tokens.may_overflow, tokens.sms = rows, may_overflow, sms
        self._still_written = ranges, waits
        # With `rows`, the tensors exist before they are filled.
        self.early = None if rows is None else self._make_room(rows, None, 0, [], False)

        self._flight = _Flight(rank)
        with self._flight.half(last=False):
            self._lane = rank.native.send_tokens(tokens, fused, rank.enter(None, exact))

    def receive(self) -> Arrival:
        native = self._rank.native
        with self._flight.half(last=True):
            stream = self._rank.enter(self._handle, self._exact)
            found = native.await_tokens(self._lane, stream)
            room = self.early or self._make_room(*found)
            outputs = room.tokens, room.scales, room.topk_idx, room.topk_weights, room.origins
            rows, scales, experts, weights, origins = map(_address, outputs)
            by_column = self._routing.slabs
            native.place_tokens(
                self._lane, rows, scales, experts, weights, origins, by_column, self._keeps_weights, stream
            )
        return room

    def _make_room(
        self, rows: int, capsule: object, scales_at: int, counts: list[int], overflowed: bool
    ) -> Arrival:
        rank, routing = self._rank, self._routing
        block = rank.pooled(capsule)
        scales = topk_idx = topk_weights = None
        if self._scale_form:
            scales = rank.carve(block, scales_at, self._scale_form[0], rows, self._scale_form[1])
        if not routing.expand:
            topk_idx = rank.empty(torch.int64, rows, routing.top_k)
            topk_weights = rank.empty(torch.float32, rows, routing.top_k)
        elif self._row_weights:
            topk_weights = rank.empty(torch.float32, rows)
            if routing.align > 1:
                topk_weights.zero_()
        return Arrival(
            Route(routing, self._handle, self._count, rows, self._exact, rank.membership),
            rank.carve(block, 0, self._dtype, rows, self._width),
            scales,
            self._counts,
            self._offsets,
            topk_idx,
            topk_weights,
            rank.empty(torch.int32, rows) if self._origins else None,
            counts,
            overflowed,
        )


def combine(
    rank: Rank,
    results: torch.Tensor,
    route: Route,
    *,
    weighted: bool,
    fused: bool,
    apart: bool = False,
    experts: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
    by_slot: bool = False,
    biases: Sequence[torch.Tensor] = (),
    out: torch.Tensor | None = None,
    waits: torch.Tensor | None = None,
    sms: int = 0,
) -> Callable[[], torch.Tensor]:
    """Sends, and returns the function that receives. The tensors of the options must be contiguous."""
    if route.membership is not rank.membership:
        raise ValueError("`routed` is stale: it comes from another group, or from before rejoin()")
    width, dtype = results.shape[1], results.dtype
    sent = _native.ExpertResults(
        rank.prepare(route.routing).native, route.tokens, width, name_of(dtype), weighted
    )
    if results.stride(1) != 1:
        results = results.contiguous()
    elif not results.is_contiguous():
        sent.stride = results.stride(0)
    sent.rows, sent.handle, sent.waits = results.data_ptr(), route.handle.data_ptr(), _address(waits)
    sent.apart, sent.experts, sent.weights = apart, _address(experts), _address(weights)
    sent.by_slot, sent.sms = by_slot, sms
    for index, bias in enumerate(biases):
        sent.set_bias(index, bias.data_ptr())
    flight = _Flight(rank)
    with flight.half(last=False):
        lane = rank.native.send_results(sent, fused, rank.enter(route.handle))

    def receive(
        still_read: object = (results if fused else None, experts, weights, biases, waits),
    ) -> torch.Tensor:
        with flight.half(last=True):
            output = rank.empty(dtype, route.tokens, width) if out is None else out
            rank.native.sum_results(lane, output.data_ptr(), rank.enter(route.handle))
        return output

    return receive
