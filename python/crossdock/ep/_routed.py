"""What a dispatch returns, and the two ways to make a call: directly, or as an operator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from crossdock.ep import _autograd  # noqa: F401 - it gives the operators their backward passes
from crossdock.ep import _operators as operators
from crossdock.ep._calls import Received
from crossdock.ep._exchange import Exchange
from crossdock.ep._handle import DispatchRecord
from crossdock.ep._operators import Options, Rows, Sizes, call, saved
from crossdock.ep._torch_modes import active_modes

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """A call that has sent, and has yet to receive. Dropping one without `wait` fails the group."""

    def __init__(self, receive: Callable[[], Result]) -> None:
        self._receive: Callable[[], Result] | None = receive

    def wait(self) -> Result:
        """Receives, and returns the call's result. On a GPU, only an exact dispatch waits for the device."""
        if self._receive is not None:
            self._result = self._receive()
            self._receive = None
        return self._result


class Routed:
    """The tokens that have come to this rank's experts. docs/experts.md describes the fields."""

    tokens: Tensor
    scales: Tensor | None
    counts: Tensor
    offsets: Tensor
    topk_idx: Tensor | None
    topk_weights: Tensor | None
    quantized: tuple[Tensor, Tensor] | None = None

    # A direct dispatch leaves a record. An operator leaves the other four, which _operators.py describes.
    _record: DispatchRecord | None = None
    _link: Tensor | None = None
    _handle: Tensor
    _sent: int
    _options: Options
    _output: Tensor | None = None

    def __init__(self, key: Tensor, weighted: bool, results: tuple[int, torch.dtype]) -> None:
        """`results` is the width and the dtype of the experts' results."""
        self._key, self._weighted, self._results = key, weighted, results

    @property
    def output(self) -> Tensor:
        """An empty tensor for the experts' results. With `expand=False`, using it saves `combine` a copy."""
        if self._output is None:
            width, dtype = self._results
            if torch.compiler.is_compiling() or active_modes():  # Each must see the allocation.
                self._output = self.counts.new_empty(self._rows(), width, dtype=dtype)
            else:
                exchange = Exchange.named_by(self._key)
                record = self._record or operators.record_in(
                    exchange, self._handle, self._sent, self._rows(), self._options.exact
                )
                self._output = exchange.communicator.empty_results(record, width, dtype)
        return self._output

    def _rows(self) -> int:
        if self._record is not None:
            return self._record.rows
        assert self._link is not None
        return self._link.shape[0]


def receive_directly(routed: Routed, receive: Callable[[], Received]) -> Routed:
    received = receive()
    routed.tokens, routed.scales, routed._record = received.tokens, received.scales, received.record
    routed.counts, routed.offsets = received.counts, received.offsets
    routed.topk_idx, routed.topk_weights = received.topk_idx, received.topk_weights
    return routed


def dispatch_by_operator(
    routed: Routed,
    x: Tensor,
    scales: Tensor | None,
    topk_idx: Tensor,
    topk_weights: Tensor,
    table: Tensor | None,
    sizes: Sizes,
    options: Options,
    wait: bool,
) -> Routed | Pending[Routed]:
    routed._sent, routed._options = x.shape[0], options
    has_scales, numbers = scales is not None or bool(sizes.fp8), (list(sizes), list(options))
    arguments = routed._key, x, scales, topk_idx, topk_weights, table, *numbers
    if wait:
        return _fill_in(routed, call(operators.dispatch, *arguments), sizes, has_scales)
    pending = call(operators.dispatch_send, *arguments)
    formats = _without_rows(x), None if scales is None else _without_rows(scales)
    rest = pending, routed._key, *formats, routed._sent, *numbers
    return Pending(partial(_wait_for_rows, routed, rest, sizes, has_scales))


def combine_by_operator(results: Tensor, routed: Routed, wait: bool) -> Tensor | Pending[Tensor]:
    if routed._record is None:
        link, handle, tokens, options = routed._link, routed._handle, routed._sent, routed._options
    else:
        record = routed._record
        link, handle = routed.counts.new_empty(record.rows, dtype=torch.float32), record.handle
        tokens, options = record.tokens, Options(int(record.exact), 0, int(routed._weighted), 0, 0, 0)
    arguments = routed._key, results, link, handle, tokens, list(options)
    if wait:
        return saved(call(operators.combine, *arguments))
    pending = call(operators.combine_send, *arguments)
    rest = pending, routed._key, _without_rows(results), handle, tokens, results.shape[0], list(options)
    return Pending(partial(_wait_for_sums, rest))


def _without_rows(matrix: Tensor) -> Tensor:
    return matrix.new_empty(0, matrix.shape[1])


def _wait_for_rows(routed: Routed, arguments: tuple[Any, ...], sizes: Sizes, has_scales: bool) -> Routed:
    return _fill_in(routed, call(operators.dispatch_wait, *arguments), sizes, has_scales)


def _wait_for_sums(arguments: tuple[Any, ...]) -> Tensor:
    return saved(call(operators.combine_wait, *arguments))


def _fill_in(routed: Routed, outputs: Sequence[Tensor], sizes: Sizes, has_scales: bool) -> Routed:
    rows, options = Rows(*outputs), routed._options
    routed.tokens, routed.counts, routed.offsets = saved(rows.tokens), rows.counts, rows.offsets
    routed.scales = rows.scales if has_scales and not options.dequantize else None
    routed.quantized = (rows.fp8_tokens, rows.scales) if options.dequantize else None
    routed.topk_idx = None if sizes.expand else rows.topk_idx
    routed.topk_weights = None if options.weighted else rows.topk_weights
    routed._link, routed._handle = saved(rows.link), rows.handle
    return routed
