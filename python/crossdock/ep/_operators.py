"""Dispatch and combine as `torch.library` operators: their schemas, kernels and fake kernels.

docs/experts-training.md lists them, and _autograd.py has their backward passes. Their arguments share names:

- `key` names an `Exchange`, and `sizes` and `options` hold a `Sizes` and an `Options`.
- `handle` is the dispatch's record, and `tokens` the number that it sent.
- `link` has one value for each row, which nothing reads. It goes from a dispatch to its combine, so that the
  dispatch's backward pass runs even on a rank whose results don't depend on the rows. If the combine applies
  the weights, its gradient is that of each row's weight.
- `pending` stands for a call in flight. The function that receives is an attribute of its storage.

torch's dispatcher costs as much as a small call, so `call` skips it unless a compiler or a mode is active.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops import effects
from torch.utils.checkpoint import CheckpointPolicy

from crossdock._native import SCALE_CHANNELS
from crossdock.ep import _gradients
from crossdock.ep._calls import Received
from crossdock.ep._exchange import Exchange
from crossdock.ep._handle import DispatchRecord
from crossdock.ep._quantized import dequantized
from crossdock.ep._rounds import record_of
from crossdock.ep._torch_modes import active_modes, traced_graph


class Sizes(NamedTuple):
    """What the fake kernels need to know of a group. As an argument, it is in the key of torch's caches."""

    ranks: int
    local_experts: int
    top_k: int
    hidden: int
    expand: int
    fp8: int
    worst_rows: int
    handle_words: int


class Options(NamedTuple):
    """The choices of one dispatch and its combines, each as 0 or 1."""

    exact: int
    row_weights: int
    weighted: int  # The combine applies the weights.
    dequantize: int
    trains_tokens: int
    trains_weights: int


class Rows(NamedTuple):
    """The outputs of a dispatch. Those that it doesn't have are empty."""

    tokens: Tensor
    scales: Tensor
    fp8_tokens: Tensor
    counts: Tensor
    offsets: Tensor
    topk_idx: Tensor
    topk_weights: Tensor
    link: Tensor
    handle: Tensor


library = torch.library.Library("crossdock", "FRAGMENT")  # type: ignore[no-untyped-call]
# A graph that torch.compile captures by itself would replay a call without its Python, which keeps the order.
_TAGS = [getattr(torch.Tag, name) for name in ("cudagraph_unsafe",) if hasattr(torch.Tag, name)]
# After a graph break, torch.compile would otherwise trace into an operator's own Python.
untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = torch._disable_dynamo
# What `call` runs in place of each operator: its kernel, which _autograd.py wraps if it has a backward pass.
eager_forms: dict[Any, Callable[..., Any]] = {}


def call(operator: Any, *arguments: Any) -> Any:
    """Calls an operator, or its eager form if torch's dispatcher has nothing to do for the call."""
    if torch.compiler.is_compiling() or active_modes() or any(map(_needs_dispatcher, arguments)):
        return operator(*arguments)
    return eager_forms[operator](*arguments)


def _needs_dispatcher(argument: object) -> bool:
    """Autograd may bring a gradient that a collective has yet to fill, or whose negation is put off."""
    is_plain = type(argument) in (Tensor, torch.nn.Parameter)
    return isinstance(argument, Tensor) and (not is_plain or argument.is_neg())


def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    library.define(name + schema, tags=_TAGS)  # type: ignore[no-untyped-call]
    operator = getattr(torch.ops.crossdock, name).default
    eager_forms[operator] = untraced(kernel)
    library.impl(name, eager_forms[operator], "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(operator, fake, lib=library)
    # All ranks must make the same calls in the same order, so no compiler may drop, repeat or reorder one.
    effects._register_effectful_op(operator, effects._EffectType.ORDERED)
    return operator


def _pending(like: Tensor, receive: Callable[[], Any], received_at_once: bool = False) -> Tensor:
    """Anomaly detection reads a `pending` that passes through autograd, so that one must not be NaN."""
    pending = (like.new_empty if received_at_once else like.new_zeros)(1, dtype=torch.float32)
    vars(pending.untyped_storage())["_crossdock_receive"] = receive
    return pending


def _fake_pending(key: Tensor, like: Tensor, *rest: Any) -> Tensor:
    return like.new_empty(1, dtype=torch.float32)


def _receive(pending: Tensor, *rest: Any) -> Any:
    attributes = vars(pending.untyped_storage())
    if "_crossdock_receive" not in attributes:
        raise ValueError("this call is over; a checkpoint must save both halves of a call, or neither")
    result = attributes["_crossdock_receive"]()
    del attributes["_crossdock_receive"]
    return result


def record_in(exchange: Exchange, handle: Tensor, tokens: int, rows: int, exact: int) -> DispatchRecord:
    """A handle has lost its record if a checkpoint or a compiler has passed on another tensor for it."""
    record: DispatchRecord | None = getattr(handle, "_crossdock_record", None)
    return record or record_of(exchange.communicator, exchange.routing, handle, tokens, rows, bool(exact))


def _send_tokens(
    key: Tensor,
    x: Tensor,
    scales: Tensor | None,
    topk_idx: Tensor,
    topk_weights: Tensor,
    table: Tensor | None,
    sizes: Sequence[int],
    options: Sequence[int],
    *,
    wait: bool,
) -> Callable[[], list[Tensor]]:
    exchange, chosen = Exchange.named_by(key), Options(*options)
    exchange.check_tokens(x, scales, topk_idx, topk_weights)
    exact, row_weights = bool(chosen.exact), bool(chosen.row_weights)
    rows = None if exact else Sizes(*sizes).worst_rows
    receive = exchange.send_tokens(x, scales, topk_idx, topk_weights, table, exact, wait, row_weights, rows)
    return lambda: _outputs(exchange, receive(), bool(chosen.dequantize))


def _outputs(exchange: Exchange, received: Received, dequantize: bool) -> list[Tensor]:
    empty, tokens, scales, fp8_tokens = exchange.communicator.empty, received.tokens, received.scales, None
    if scales is not None:
        if scales.storage_offset():  # The scales share a part of the pool with the rows, as no outputs may.
            scales = scales.view(torch.uint8).clone().view(scales.dtype)
        if dequantize:
            tokens, fp8_tokens = dequantized(tokens, scales, exchange.model.dtype), tokens
    routing = received.counts, received.offsets, received.topk_idx, received.topk_weights
    handle = received.record.handle.detach()  # The record's own tensor would make a reference cycle.
    vars(handle)["_crossdock_record"] = received.record
    outputs = tokens, scales, fp8_tokens, *routing, empty(torch.float32, received.record.rows), handle
    return [empty(torch.int32, 0) if output is None else output for output in outputs]


def _fake_outputs(
    x: Tensor, scales: Tensor | None, sizes: Sequence[int], options: Sequence[int]
) -> list[Tensor]:
    group, chosen = Sizes(*sizes), Options(*options)
    rows: Any = group.worst_rows
    words: Any = group.handle_words
    if chosen.exact:  # The handle is longer if some rank's batch takes several rounds.
        rows, words = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))

    def empty(dtype: torch.dtype, *shape: int, present: int = True) -> Tensor:
        return x.new_empty(shape, dtype=dtype) if present else x.new_empty(0, dtype=torch.int32)

    quantizes = group.fp8 and scales is None
    weights_shape = (rows,) if group.expand else (rows, group.top_k)
    return [
        empty(torch.float8_e4m3fn if quantizes and not chosen.dequantize else x.dtype, rows, x.shape[1]),
        empty(torch.float32, rows, -(-group.hidden // SCALE_CHANNELS), present=quantizes)
        if scales is None
        else empty(scales.dtype, rows, scales.shape[1]),
        empty(torch.float8_e4m3fn, rows, group.hidden, present=chosen.dequantize),
        empty(torch.int32, group.local_experts),
        empty(torch.int32, (group.local_experts if group.expand else group.ranks) + 1),
        empty(torch.int64, rows, group.top_k, present=not group.expand),
        empty(torch.float32, *weights_shape, present=chosen.row_weights or not group.expand),
        empty(torch.float32, rows),
        empty(torch.int32, words),
    ]


def _send_results(
    key: Tensor,
    results: Tensor,
    link: Tensor,
    handle: Tensor,
    tokens: int,
    options: Sequence[int],
    *,
    wait: bool,
) -> Callable[[], Tensor]:
    exchange, chosen = Exchange.named_by(key), Options(*options)
    exchange.check_results(results, rows := link.shape[0])
    record = record_in(exchange, handle, tokens, rows, chosen.exact)
    return exchange.send_results(results, record, bool(chosen.weighted), wait)


def _fake_sums(key: Tensor, results: Tensor, link: Tensor, handle: Tensor, tokens: int, *rest: Any) -> Tensor:
    return results.new_empty(tokens, results.shape[1])


def _send_rows_gradient(
    key: Tensor,
    handle: Tensor,
    of_rows: Tensor | None,
    of_weights: Tensor | None,
    tokens: int,
    rows: int,
    exact: int,
    wait: bool,
) -> Tensor:
    exchange = Exchange.named_by(key)
    record = record_in(exchange, handle, tokens, rows, exact)
    return _pending(handle, _gradients.send_rows_gradient(exchange, record, of_rows, of_weights, wait), wait)


def _send_output_gradient(
    key: Tensor, handle: Tensor, of_output: Tensor, rows: int, options: Sequence[int], wait: bool
) -> Tensor:
    exchange, chosen = Exchange.named_by(key), Options(*options)
    record = record_in(exchange, handle, of_output.shape[0], rows, chosen.exact)
    receive = _gradients.send_output_gradient(exchange, record, of_output, bool(chosen.weighted), wait)
    return _pending(handle, receive, wait)


_TOKENS = (
    "(Tensor key, Tensor x, Tensor? scales, Tensor topk_idx, Tensor topk_weights, Tensor? table,"
    " int[] sizes, int[] options)"
)
# A `Rows`. If an operator has effects and sizes that depend on the data, Inductor allows it only one output.
_ROWS = "Tensor[]"
_RESULTS = "(Tensor key, Tensor results, Tensor link, Tensor handle, SymInt tokens, int[] options)"

dispatch = _define(
    "dispatch",
    f"{_TOKENS} -> {_ROWS}",
    lambda *arguments: _send_tokens(*arguments, wait=True)(),
    lambda key, x, scales, ids, weights, table, sizes, options: _fake_outputs(x, scales, sizes, options),
)
dispatch_send = _define(
    "dispatch_send",
    f"{_TOKENS} -> Tensor",
    lambda *arguments: _pending(arguments[1], _send_tokens(*arguments, wait=False)),
    _fake_pending,
)
# `x` and `scales` have no rows here. They give only the dtypes and widths.
dispatch_wait = _define(
    "dispatch_wait",
    "(Tensor pending, Tensor key, Tensor x, Tensor? scales, SymInt tokens, int[] sizes, int[] options)"
    f" -> {_ROWS}",
    _receive,
    lambda pending, key, x, scales, tokens, sizes, options: _fake_outputs(x, scales, sizes, options),
)
combine = _define(
    "combine", f"{_RESULTS} -> Tensor", lambda *arguments: _send_results(*arguments, wait=True)(), _fake_sums
)
combine_send = _define(
    "combine_send",
    f"{_RESULTS} -> Tensor",
    lambda *arguments: _pending(arguments[1], _send_results(*arguments, wait=False)),
    _fake_pending,
)
# `results` has no rows here either.
combine_wait = _define(
    "combine_wait",
    "(Tensor pending, Tensor key, Tensor results, Tensor handle, SymInt tokens, SymInt rows, int[] options)"
    " -> Tensor",
    _receive,
    lambda pending, key, results, handle, tokens, rows, options: results.new_empty(tokens, results.shape[1]),
)

dispatch_backward = _define(
    "dispatch_backward",
    "(Tensor key, Tensor handle, Tensor? of_rows, Tensor? of_weights, SymInt tokens, SymInt rows, int exact,"
    " bool wait) -> Tensor",
    _send_rows_gradient,
    _fake_pending,
)
combine_backward = _define(
    "combine_backward",
    "(Tensor key, Tensor handle, Tensor of_output, SymInt rows, int[] options, bool wait) -> Tensor",
    _send_output_gradient,
    _fake_pending,
)
backward_wait = _define(
    "backward_wait",
    "(Tensor pending, ScalarType dtype, SymInt[] shape, SymInt[] weights_shape) -> (Tensor, Tensor)",
    _receive,
    lambda pending, dtype, shape, weights_shape: (
        pending.new_empty(shape, dtype=dtype),
        pending.new_empty(weights_shape),
    ),
)

OPERATORS = frozenset({dispatch, dispatch_send, dispatch_wait, combine, combine_send, combine_wait})


def _mark_calls_as_saved(output: Tensor) -> Tensor:
    saved = set()
    for node in getattr(traced_graph(), "nodes", ()):
        is_call = node.target is torch.ops.higher_order.with_effects and node.args[1] in OPERATORS
        if is_call or (node.target is getitem and node.args[0] in saved):
            saved.add(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return output


library.define("saved(Tensor(a) output) -> Tensor(a)")  # type: ignore[no-untyped-call]
library.impl("saved", untraced(_mark_calls_as_saved), "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]


def saved(output: Tensor) -> Tensor:
    """Returns a call's output, and keeps a checkpoint within a compiled function from recomputing that call.

    torch orders effects only within each pass, so it can't move a call to the backward pass. The mark must
    come after the checkpoint's own, and so from an operator that follows the call.
    """
    return torch.ops.crossdock.saved(output) if torch.compiler.is_compiling() else output
