"""One dispatch or combine, in terms of tensors that have been checked. It knows nothing of autograd."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import torch

from crossdock import _native
from crossdock._runtime.tensors import check_tensor, dtype_name
from crossdock.ep._checks import require
from crossdock.ep._modes import outside_modes
from crossdock.ep._rank import Rank, Route, Routing, storage_of

SCALE_CHANNELS = 128


class Quantize(IntEnum):
    """To FP8: with float scales; with those raised to powers of two; and with those as one byte each."""

    NO = 0
    PLAIN = 1
    ROUNDED = 2
    PACKED = 3


class Gradient(IntEnum):
    """What a combine in a backward pass adds up."""

    NO = 0
    OF_TOKENS = 1
    OF_WEIGHTS = 2


@dataclass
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

    open = False

    def __init__(self, rank: Rank) -> None:
        self.rank, self.membership = rank, rank.membership

    def half(self, last: bool) -> "_Flight":
        if self.membership is not self.rank.membership:
            raise ValueError("this call is stale: it was sent before rejoin()")
        if last and not self.open:
            raise ValueError("this call is over: it has been waited for, or its wait has raised before")
        self._last = last
        return self

    def __enter__(self) -> None:
        self.open = True

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.open = not self._last
            return
        if issubclass(kind, ValueError | _native.Error):
            self.open = self._last  # nothing has been done, or the group has failed already
        else:
            self.abandon()
        self.rank.finish_close()

    def abandon(self) -> None:
        if self.open and self.membership is self.rank.membership:
            self.open = False
            with suppress(_native.Error):
                self.rank.native.abandon(self.rank.enter())

    __del__ = abandon


class Dispatch:
    """Making it sends. If it is `fused`, `receive` must follow at once.

    engine/ep/experts.h describes the options.
    """

    @outside_modes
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
        labels: torch.Tensor | None = None,
        rows: int | None = None,
        may_overflow: bool = False,
        row_weights: bool = False,
        keeps_weights: bool = False,
        origins: bool = False,
        ranges: torch.Tensor | None = None,
        waits: torch.Tensor | None = None,
        sms: int = 0,
        forward: Route | None = None,
    ) -> None:
        x, experts = x.contiguous(), experts.long().contiguous()
        weights = None if weights is None else weights.float().contiguous()
        scales = None if scales is None else scales.contiguous()
        labels = None if labels is None else labels.long().contiguous()
        self._rank, self._routing, self._exact, self._fused = rank, routing, exact, fused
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
        dtype = "byte" if x.dtype.itemsize == 1 else dtype_name(x.dtype)
        tokens = _native.ExpertTokens(prepared.native, self._count, self._width, dtype, quantize, exact)
        tokens.x, tokens.experts, tokens.weights = x.data_ptr(), experts.data_ptr(), _address(weights)
        tokens.handle, tokens.counts = self._handle.data_ptr(), self._counts.data_ptr()
        tokens.offsets = self._offsets.data_ptr()
        # Setting a field costs far more than testing for its default.
        if scales is not None:
            tokens.scales, tokens.scale_words = scales.data_ptr(), scales.shape[1]
        if labels is not None:
            tokens.labels = labels.data_ptr()
        if forward is not None:
            tokens.forward_handle = forward.handle.data_ptr()
        if ranges is not None:
            tokens.ranges = ranges.data_ptr()
        if waits is not None:
            tokens.waits = waits.data_ptr()
        if rows is not None:
            tokens.rows = rows
        if may_overflow or sms:
            tokens.may_overflow, tokens.sms = may_overflow, sms
        self._still_written = ranges, waits
        self._stream = rank.enter(forward, exact)
        # With `rows`, the tensors exist before they are filled.
        self.early = None if rows is None else self._make_room(rows, None, 0, [], False)
        self._segment = rank.take_segment() if exact and fused else None
        if self._segment is not None:
            tokens.room, tokens.room_bytes = self._segment.data_ptr(), self._segment.nbytes()
        self._flight = _Flight(rank)
        with self._flight.half(last=False):
            self._lane = rank.native.send_tokens(tokens, fused, self._stream)

    @outside_modes
    def receive(self) -> Arrival:
        native = self._rank.native
        if self.early and not self._fused:  # the caller has had these meanwhile
            early = self.early
            for tensor in (early.tokens, early.scales, early.counts, early.origins, *self._still_written):
                if tensor is not None:
                    check_tensor(tensor, "an output of the dispatch")
        with self._flight.half(last=True):
            stream = self._stream if self._fused else self._rank.enter(None, self._exact)
            if stream != self._stream:
                self._rank.record_use(self._handle, self._counts, self._offsets)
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
        self, rows: int, place: object, scales_at: int, counts: list[int], overflowed: bool
    ) -> Arrival:
        rank, routing = self._rank, self._routing
        block = self._segment if place is True else storage_of(place)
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
            Route(routing, self._handle, self._count, rows, self._exact, rank.membership, self._stream),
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


@outside_modes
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
    gradient: Gradient = Gradient.NO,
) -> Callable[[], torch.Tensor]:
    """Sends, and returns the function that receives, which must follow at once if the call is `fused`.

    The tensors of the options must be contiguous.
    """
    if route.membership is not rank.membership:
        raise ValueError("`routed` is stale: it comes from another group, or from before rejoin()")
    width, dtype = results.shape[1], results.dtype
    sent = _native.ExpertResults(
        rank.prepare(route.routing).native, route.tokens, width, dtype_name(dtype), weighted
    )
    if results.stride(1) != 1:
        results = results.contiguous()
    elif not results.is_contiguous():
        sent.stride = results.stride(0)
    sent.rows, sent.handle = results.data_ptr(), route.handle.data_ptr()
    if waits is not None:
        sent.waits = waits.data_ptr()
    if apart:
        sent.apart, sent.experts, sent.weights = True, _address(experts), _address(weights)
    if by_slot or sms:
        sent.by_slot, sent.sms = by_slot, sms
    if gradient:
        sent.set_gradient(gradient)
    for index, bias in enumerate(biases):
        sent.set_bias(index, bias.data_ptr())
    flight = _Flight(rank)
    with flight.half(last=False):
        stream = rank.enter(route)
        if rank.capturing:
            sent.captured = True
        lane = rank.native.send_results(sent, fused, stream)
    still_read = (results if fused else None, experts, weights, waits, *biases)
    return partial(
        _sum_results, flight, lane, stream if fused else None, route, width, dtype, out, still_read
    )


@outside_modes
def _sum_results(
    flight: _Flight,
    lane: int,
    stream: int | None,
    route: Route,
    width: int,
    dtype: torch.dtype,
    out: torch.Tensor | None,
    still_read: Sequence[torch.Tensor | None],
) -> torch.Tensor:
    """Without a `stream`, the caller has had its tensors since the first half."""
    rank = flight.rank
    if stream is None:
        for tensor in still_read:
            if tensor is not None:
                check_tensor(tensor, "an argument of the combine")
        if out is not None:
            require("out", out, (route.tokens, width), (dtype,), rank.device, written=True)
    with flight.half(last=True):
        output = rank.empty(dtype, route.tokens, width) if out is None else out
        rank.native.sum_results(lane, output.data_ptr(), rank.enter(route) if stream is None else stream)
    return output
