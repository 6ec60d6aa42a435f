"""The backward passes of the operators.

A call with `wait=False` is two nodes, which autograd runs in reverse: the node of the wait sends the
gradients, and the node of the send receives them. Whatever ran between the halves runs between these too.
The gradient of a forward call's `pending` tensor is that of the backward call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from crossdock.ep import _operators as operators
from crossdock.ep._halves import is_part_of_base
from crossdock.ep._operators import Options, Rows, Sizes, call, eager_forms, untraced

# Each `_note_*` keeps in the node what one half of the backward pass needs. The handles are attributes and
# not saved tensors, so that a checkpoint has no need to repeat a call for their sake.


def _note_tokens(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    _, x, _, _, weights, _, _, options = inputs
    ctx.options = Options(*options)
    if (x.requires_grad and not ctx.options.trains_tokens) or (
        weights.requires_grad and not ctx.options.trains_weights
    ):
        raise ValueError("the dispatch was traced for other inputs than now require gradients")
    ctx.x_format, ctx.weights_format = (x.dtype, x.shape), (weights.dtype, weights.shape)


def _note_rows(ctx: Any, key: Tensor, tokens: int, sizes: Sizes, options: Options, rows: Rows) -> None:
    ctx.key, ctx.tokens, ctx.sizes, ctx.options = key, tokens, sizes, options
    ctx.handle, ctx.rows, ctx.dtype = rows.handle, rows.link.shape[0], rows.tokens.dtype
    ctx.set_materialize_grads(False)
    constant = [rows.scales, rows.fp8_tokens]
    constant += [] if options.trains_tokens else [rows.tokens]
    constant += [] if options.trains_weights else [rows.topk_weights]
    ctx.mark_non_differentiable(*constant)


def _note_dispatch(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _note_tokens(ctx, inputs, output)
    _note_rows(ctx, inputs[0], inputs[1].shape[0], Sizes(*inputs[-2]), ctx.options, Rows(*output))


def _note_dispatch_wait(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, key, x, _, tokens, sizes, options = inputs
    _note_rows(ctx, key, tokens, Sizes(*sizes), Options(*options), Rows(*output))
    _finish_recomputing(ctx, x)


def _finish_recomputing(ctx: Any, empty: Tensor) -> None:
    """A checkpoint recomputes only up to the last tensor that was saved. Saving one in the second half of a
    call keeps the recomputation from stopping between the halves, which would abandon the call."""
    ctx.save_for_backward(empty)


def _send_rows_gradient(ctx: Any, gradients: Sequence[Any], wait: bool) -> Tensor:
    """All ranks make the same calls, so a rank that has no gradient sends zeros."""
    given, sizes, options = Rows(*gradients), ctx.sizes, ctx.options
    of_rows: Tensor | None = given.tokens if options.trains_tokens else None
    if options.trains_tokens and of_rows is None:
        of_rows = ctx.handle.new_zeros(ctx.rows, sizes.hidden, dtype=ctx.dtype)
    of_weights: Tensor | None = None
    if options.trains_weights:
        of_weights = given.link if options.weighted else given.topk_weights
        if of_weights is None:
            shape = (ctx.rows,) if sizes.expand else (ctx.rows, sizes.top_k)
            of_weights = ctx.handle.new_zeros(shape, dtype=torch.float32)
    pending: Tensor = call(
        operators.dispatch_backward,
        ctx.key,
        ctx.handle,
        of_rows,
        of_weights,
        ctx.tokens,
        ctx.rows,
        options.exact,
        wait,
    )
    return pending


def _receive_tokens_gradient(ctx: Any, pending: Tensor) -> tuple[Any, ...]:
    options = ctx.options
    dtype, shape = ctx.x_format if options.trains_tokens else (torch.float32, [0])
    weights_dtype, weights_shape = ctx.weights_format if options.trains_weights else (None, [0])
    of_x, of_weights = call(operators.backward_wait, pending, dtype, shape, weights_shape)
    of_weights = of_weights.to(weights_dtype) if options.trains_weights else None
    return None, of_x if options.trains_tokens else None, None, None, of_weights, None, None, None


def _note_results(ctx: Any, inputs: Sequence[Any], output: Any, sent_early: bool = True) -> None:
    _, results, _, _, _, options = inputs
    ctx.options, ctx.dtype, ctx.shape = Options(*options), results.dtype, results.shape
    if ctx.options.weighted and ctx.options.trains_weights:
        # A slice of a buffer is copied, as an edit of any other part would bump its version.
        copies = sent_early and type(results) is Tensor and is_part_of_base(results)
        ctx.save_for_backward(results.clone() if copies else results)


def _note_combine(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _note_results(ctx, inputs, output, sent_early=False)
    ctx.key, ctx.handle, ctx.rows = inputs[0], inputs[3], inputs[1].shape[0]


def _note_combine_wait(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _, ctx.key, results, ctx.handle, _, ctx.rows, options = inputs
    ctx.options = Options(*options)
    _finish_recomputing(ctx, results)


def _send_output_gradient(ctx: Any, of_output: Tensor, wait: bool) -> Tensor:
    pending: Tensor = call(
        operators.combine_backward, ctx.key, ctx.handle, of_output, ctx.rows, list(ctx.options), wait
    )
    return pending


def _receive_results_gradient(ctx: Any, pending: Tensor) -> tuple[Any, ...]:
    options, of_link = ctx.options, None
    of_results, weights = call(
        operators.backward_wait, pending, ctx.dtype, ctx.shape, [ctx.shape[0] if options.weighted else 0]
    )
    if options.weighted:
        if options.trains_weights:
            # A weight's gradient is the dot product of its token's gradient and its expert's result.
            of_link = (of_results.float() * ctx.saved_tensors[0].float()).sum(1)
        of_results = (of_results * weights[:, None]).to(ctx.dtype)
    return None, of_results, of_link, None, None, None


def _register(operator: Any, note: Callable[..., None], backward: Callable[..., tuple[Any, ...]]) -> None:
    """Gives the operator and its eager form the same backward pass."""
    once, kernel = once_differentiable(backward), eager_forms[operator]

    def on_each_gradient(ctx: Any, given: Tensor | list[Tensor | None]) -> Any:
        return once(ctx, *given) if isinstance(given, list) else once(ctx, given)

    torch.library.register_autograd(
        operator, on_each_gradient, setup_context=untraced(note), lib=operators.library
    )

    def forward(ctx: Any, *inputs: Any) -> Any:
        note(ctx, inputs, output := kernel(*inputs))
        return tuple(output) if isinstance(output, list) else output

    methods = {"forward": staticmethod(untraced(forward)), "backward": staticmethod(once)}
    function: Any = type(f"crossdock_{operator._opname}", (torch.autograd.Function,), methods)

    def eager_form(*inputs: Any) -> Any:
        trains = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
        return function.apply(*inputs) if trains else kernel(*inputs)

    eager_forms[operator] = eager_form


_register(
    operators.dispatch,
    _note_dispatch,
    lambda ctx, *gradients: _receive_tokens_gradient(ctx, _send_rows_gradient(ctx, gradients, wait=True)),
)
_register(operators.dispatch_send, _note_tokens, _receive_tokens_gradient)
_register(
    operators.dispatch_wait,
    _note_dispatch_wait,
    lambda ctx, *gradients: (_send_rows_gradient(ctx, gradients, wait=False), *[None] * 6),
)
_register(
    operators.combine,
    _note_combine,
    lambda ctx, gradient: _receive_results_gradient(ctx, _send_output_gradient(ctx, gradient, wait=True)),
)
_register(operators.combine_send, _note_results, _receive_results_gradient)
_register(
    operators.combine_wait,
    _note_combine_wait,
    lambda ctx, gradient: (_send_output_gradient(ctx, gradient, wait=False), *[None] * 6),
)
