"""One dispatch or combine, on tensors that the caller has checked. Autograd is left to the caller too.

Each keyword option sets the field of that name in engine/ep/protocol/calls.h, which describes it.

A streamed call reads its input in its second half too. Unless `may_hold_input` is set, such a call sends
a copy, since a compiler reuses a tensor's memory once the last operator that names it has run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from crossdock import _native
from crossdock._native import Element, Fp8Mode, Gradient
from crossdock._runtime.tensors import check_tensor, require_tensor
from crossdock.ep._communicator import Communicator, storage_of
from crossdock.ep._halves import CallGuard, CallInFlight, receive_if_awaited
from crossdock.ep._handle import DispatchRecord, Routing
from crossdock.ep._quantized import BYTE_DTYPES
from crossdock.ep._torch_modes import outside_modes

_ELEMENTS = {
    torch.bfloat16: Element.BFLOAT16,
    torch.float16: Element.FLOAT16,
    torch.float32: Element.FLOAT32,
    **dict.fromkeys(BYTE_DTYPES, Element.BYTE),
}


@dataclass
class Received:
    """The outputs of a dispatch. docs/experts.md describes those that `Routed` has too."""

    record: DispatchRecord
    tokens: torch.Tensor
    scales: torch.Tensor | None
    counts: torch.Tensor
    offsets: torch.Tensor
    topk_idx: torch.Tensor | None
    topk_weights: torch.Tensor | None
    source_tokens: torch.Tensor | None  # Each row's index among its sender's tokens.
    host_counts: list[int]  # A copy of `counts`, or empty if the call was not exact.
    overflowed: bool


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _may_stream(communicator: Communicator, routing: Routing) -> bool:
    return communicator.may_stream and not routing.slabs


class Dispatch(CallInFlight[Received]):
    """The constructor sends, and `receive` receives. With `single_phase`, `receive` must follow at once.

    `row_weights` and `source_tokens` ask for those optional outputs. If `rows` is given, the outputs are
    allocated at once, as `preallocated`, and `receive` fills them.
    """

    @outside_modes
    def __init__(
        self,
        communicator: Communicator,
        routing: Routing,
        x: torch.Tensor,
        experts: torch.Tensor,
        weights: torch.Tensor | None,
        *,
        exact: bool,
        single_phase: bool,
        fp8: Fp8Mode = Fp8Mode.NONE,
        input_scales: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        rows: int | None = None,
        may_overflow: bool = False,
        keep_remote_weights: bool = False,
        source_ranges: torch.Tensor | None = None,
        wait_ns: torch.Tensor | None = None,
        sms: int = 0,
        forward: DispatchRecord | None = None,
        row_weights: bool = False,
        source_tokens: bool = False,
        may_hold_input: bool = False,
    ) -> None:
        if single_phase:
            receive_if_awaited(communicator.last_calls[-1])
        self._communicator, self._routing = communicator, routing
        self._exact, self._single_phase = exact, single_phase
        self._wants_row_weights, self._wants_source_tokens = row_weights, source_tokens
        self._tokens, self._width = x.shape
        self._dtype = x.dtype
        self._scale_format: tuple[torch.dtype, int] | None = None  # The dtype, and how many a row has.
        self._statistics = source_ranges, wait_ns

        native, local_experts = (
            communicator.native_routing(routing),
            routing.num_experts // communicator.num_ranks,
        )
        self._handle = communicator.empty(torch.int32, native.handle_words)
        self._counts = communicator.empty(torch.int32, local_experts)
        offsets = (local_experts if routing.expand else communicator.num_ranks) + 1
        self._offsets = communicator.empty(torch.int32, offsets)

        # The call holds only addresses, so each converted tensor stays in a local until it has been sent.
        if not (single_phase or may_hold_input) and _may_stream(communicator, routing):
            x, input_scales = x.clone(), None if input_scales is None else input_scales.clone()
        x, experts = x.contiguous(), experts.long().contiguous()
        call = _native.DispatchCall(
            x.data_ptr(), _ELEMENTS[x.dtype], self._tokens, self._width, self._handle.data_ptr(), single_phase
        )
        call.experts, call.counts = experts.data_ptr(), self._counts.data_ptr()
        call.offsets = self._offsets.data_ptr()
        # Setting a field costs far more than testing whether it has its default.
        if not exact:
            call.exact = False
        if weights is not None:
            weights = weights.float().contiguous()
            call.weights = weights.data_ptr()
        if input_scales is not None:
            input_scales = input_scales.contiguous()
            call.input_scales, call.scale_bytes = input_scales.data_ptr(), 4 * input_scales.shape[1]
            self._scale_format = input_scales.dtype, input_scales.shape[1]
        if fp8:
            call.fp8, self._dtype = fp8, torch.float8_e4m3fn
            scales = -(-self._width // _native.SCALE_CHANNELS)
            packed = fp8 == Fp8Mode.UE8M0_SCALES
            self._scale_format = (torch.int32, scales // 4) if packed else (torch.float32, scales)
        if labels is not None:
            labels = labels.long().contiguous()
            call.labels = labels.data_ptr()
        if forward is not None:
            call.forward_handle, self.is_gradient = forward.handle.data_ptr(), True
        if source_ranges is not None:
            call.source_ranges = source_ranges.data_ptr()
        if wait_ns is not None:
            call.wait_ns = wait_ns.data_ptr()
        if rows is not None:
            call.rows = rows
        if keep_remote_weights:
            call.keep_remote_weights = True
        if may_overflow or sms:
            call.may_overflow, call.sms = may_overflow, sms

        self._stream = communicator.use_current_stream(forward, exact)
        self.preallocated = None if rows is None else self._allocate_outputs(rows, None, 0, [], -1, False)
        self._segment = communicator.take_segment() if exact and single_phase else None
        if self._segment is not None:
            call.segment, call.segment_bytes = self._segment.data_ptr(), self._segment.nbytes()
        self._guard = CallGuard(communicator)
        with self._guard.half(second=False):
            self._slot = communicator.native.send_tokens(native.routing, call, self._stream)
        if single_phase:
            self._inputs = x, input_scales  # The second half sends the later chunks.
        self._note_sent(self._slot, single_phase, x, input_scales)

    def _run_second_half(self) -> Received:
        communicator, out = self._communicator, self.preallocated
        if out and not self._single_phase:
            # The caller has held these tensors since the first half, and may have freed their storage.
            for tensor in (out.tokens, out.scales, out.counts, out.source_tokens, *self._statistics):
                if tensor is not None:
                    check_tensor(tensor, "an output of the dispatch")
        with self._guard.half(second=True):
            stream = (
                self._stream if self._single_phase else communicator.use_current_stream(None, self._exact)
            )
            if stream != self._stream:
                communicator.record_stream(self._handle, self._counts, self._offsets)
            sizes = communicator.native.await_tokens(self._slot, stream)
            out = out or self._allocate_outputs(*sizes)
            outputs = out.tokens, out.scales, out.topk_idx, out.topk_weights, out.source_tokens
            rows, scales, experts, weights, source_tokens = map(_address, outputs)
            communicator.native.place_tokens(
                self._slot, rows, scales, experts, weights, source_tokens, stream
            )
        return out

    def _allocate_outputs(
        self,
        rows: int,
        pooled: object,
        scales_offset: int,
        counts: list[int],
        most_tokens: int,
        overflowed: bool,
    ) -> Received:
        """Takes what `await_tokens` returns. `pooled` is True for this call's segment, a capsule, or None."""
        communicator, routing = self._communicator, self._routing
        storage = self._segment if pooled is True else storage_of(pooled)
        scales = topk_idx = topk_weights = None
        if self._scale_format:
            dtype, count = self._scale_format
            scales = communicator.empty_in(storage, scales_offset, dtype, rows, count)
        if not routing.expand:
            topk_idx = communicator.empty(torch.int64, rows, routing.top_k)
            topk_weights = communicator.empty(torch.float32, rows, routing.top_k)
        elif self._wants_row_weights:
            topk_weights = communicator.empty(torch.float32, rows)
            if routing.align > 1:
                topk_weights.zero_()  # The engine doesn't write the weights of the padding.
        return Received(
            DispatchRecord(
                routing,
                self._handle,
                self._tokens,
                rows,
                self._exact,
                communicator.membership,
                self._stream,
                most_tokens,
            ),
            communicator.empty_in(storage, 0, self._dtype, rows, self._width),
            scales,
            self._counts,
            self._offsets,
            topk_idx,
            topk_weights,
            communicator.empty(torch.int32, rows) if self._wants_source_tokens else None,
            counts,
            overflowed,
        )


@outside_modes
def combine(
    communicator: Communicator,
    results: torch.Tensor,
    record: DispatchRecord,
    *,
    weighted: bool,
    single_phase: bool,
    per_expert_rows: bool = False,
    experts: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
    order_by_last_entry: bool = False,
    biases: Sequence[torch.Tensor] = (),
    wait_ns: torch.Tensor | None = None,
    sms: int = 0,
    gradient: Gradient = Gradient.NONE,
    out: torch.Tensor | None = None,
    may_hold_input: bool = False,
) -> Callable[[], torch.Tensor]:
    """Sends, and returns the function that receives. With `single_phase`, that must be called at once.

    The tensors in the options must be contiguous.
    """
    if record.membership is not communicator.membership:
        raise ValueError("`routed` is stale: it comes from another group, or from before rejoin()")
    receive_if_awaited(communicator.last_calls[-1])
    rows, width = results.shape
    dtype = results.dtype
    routing = communicator.native_routing(record.routing).routing
    if not (single_phase or may_hold_input) and _may_stream(communicator, record.routing):
        results = results.clone()
    if results.stride(1) != 1:
        results = results.contiguous()
    call = _native.CombineCall(
        results.data_ptr(), _ELEMENTS[dtype], record.tokens, width, record.handle.data_ptr(), single_phase
    )
    if not results.is_contiguous():
        call.input_stride = results.stride(0) * dtype.itemsize
    if record.exact:
        call.most_tokens = record.most_tokens
    if not record.routing.expand:
        call.input_rows = rows
    if not weighted:
        call.weighted = False
    if wait_ns is not None:
        call.wait_ns = wait_ns.data_ptr()
    if per_expert_rows:
        call.per_expert_rows, call.experts, call.weights = True, _address(experts), _address(weights)
    if order_by_last_entry or sms:
        call.order_by_last_entry, call.sms = order_by_last_entry, sms
    if gradient:
        call.gradient = gradient
    for index, bias in enumerate(biases):
        call.set_bias(index, bias.data_ptr())
    guard = CallGuard(communicator)
    with guard.half(second=False):
        stream = communicator.use_current_stream(record)
        if communicator.is_capturing:
            call.captured = True
        slot = communicator.native.send_results(routing, call, stream)
    inputs = (results if single_phase else None, experts, weights, wait_ns, *biases)
    sent = _Combine(guard, slot, stream if single_phase else None, record, width, dtype, out, inputs)
    sent.is_gradient = bool(gradient)
    sent._note_sent(slot, single_phase, results)
    return sent.receive


@dataclass
class _Combine(CallInFlight[torch.Tensor]):
    """A combine, whose second half still uses `inputs`. Only a single-phase call gives a `stream`."""

    _guard: CallGuard
    slot: int
    stream: int | None
    record: DispatchRecord
    width: int
    dtype: torch.dtype
    out: torch.Tensor | None
    inputs: Sequence[torch.Tensor | None]

    def _run_second_half(self) -> torch.Tensor:
        communicator, record, out, stream = self._guard.communicator, self.record, self.out, self.stream
        shape = record.tokens, self.width
        if stream is None:
            # The caller has held these tensors since the first half, and may have freed their storage.
            for tensor in self.inputs:
                if tensor is not None:
                    check_tensor(tensor, "an argument of the combine")
            if out is not None:
                require_tensor("out", out, shape, (self.dtype,), communicator.device, contiguous=True)
        with self._guard.half(second=True):
            output = communicator.empty(self.dtype, *shape) if out is None else out
            stream = communicator.use_current_stream(record) if stream is None else stream
            communicator.native.sum_results(self.slot, output.data_ptr(), stream)
        return output
