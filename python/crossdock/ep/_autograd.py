"""Autograd for dispatch and combine.

The backward pass of a dispatch is a combine. That of a combine is a dispatch with the same routing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

import crossdock
from crossdock._native import Gradient
from crossdock._runtime.tensors import check_tensor
from crossdock.ep._calls import Dispatch, Received, combine
from crossdock.ep._communicator import Communicator
from crossdock.ep._handle import DispatchRecord
from crossdock.ep._torch_modes import outside_modes


class VersionCheck:
    """Detects an in-place edit of a tensor after it has been sent, and before autograd takes it up."""

    def __init__(self, name: str, tensor: torch.Tensor | None) -> None:
        self._name = name
        self._tensor = None if tensor is None or tensor.is_inference() else tensor
        self._version = 0 if self._tensor is None else self._tensor._version

    def check(self) -> None:
        if self._tensor is not None and self._tensor._version != self._version:
            raise ValueError(
                f"{self._name} has been changed in place since it was sent, so its gradient would be wrong"
            )


@outside_modes
def _anchor(like: torch.Tensor) -> torch.Tensor:
    """An empty tensor for the second half of a call to save.

    A checkpoint recomputes only up to the last tensor that was saved. Saving this one keeps the recomputation
    from stopping between the halves, which would abandon the call.
    """
    return like.new_empty(0)


class _Edge(torch.autograd.Function):
    @staticmethod
    @outside_modes
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_empty_strided(tensor.shape, (0,) * tensor.dim())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient


def edge_to(tensor: torch.Tensor) -> torch.Tensor:
    """A placeholder without values. Its gradient flows to the tensor as it is now, whatever edits follow."""
    return _Edge.apply(tensor) if tensor.requires_grad else tensor.detach()  # type: ignore[no-untyped-call]


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values, to be saved. A slice is copied, as any edit of its base would bump its version."""
    is_part = tensor._base is not None and tensor._base.numel() > tensor.numel()
    return tensor.detach().clone() if is_part else tensor.detach()


def _sum_gradient(
    communicator: Communicator, rows: torch.Tensor, record: DispatchRecord, gradient: Gradient
) -> torch.Tensor:
    return combine(communicator, rows, record, weighted=False, single_phase=True, gradient=gradient)()


class Dispatched(torch.autograd.Function):
    """The autograd node from the tokens and weights that were sent to the rows that have arrived."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weights: torch.Tensor,
        communicator: Communicator,
        received: Received,
        two_phase: bool,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        ctx.communicator, ctx.record = communicator, received.record
        ctx.topk_idx, ctx.weights_dtype = received.topk_idx, weights.dtype
        if two_phase:
            ctx.save_for_backward(_anchor(received.counts))
        if received.scales is not None:
            ctx.mark_non_differentiable(received.tokens)
        return received.tokens, received.topk_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows_grad: torch.Tensor, row_weights_grad: torch.Tensor | None) -> tuple[Any, ...]:
        check_tensor(rows_grad, "the gradient of the rows")
        x_grad = weights_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _sum_gradient(ctx.communicator, rows_grad, ctx.record, Gradient.OF_TOKENS)
        if ctx.needs_input_grad[1] and row_weights_grad is not None:
            check_tensor(row_weights_grad, "the gradient of the rows' weights")
            ours = row_weights_grad.where(ctx.topk_idx >= 0, 0)
            weights_grad = _sum_gradient(ctx.communicator, ours, ctx.record, Gradient.OF_WEIGHTS).to(
                ctx.weights_dtype
            )
        return x_grad, weights_grad, None, None, None


class Combined(torch.autograd.Function):
    """The autograd node from the experts' results and the weights to the sums of a combine."""

    @staticmethod
    def forward(
        ctx: Any,
        results: torch.Tensor,
        weights: torch.Tensor | None,
        values: torch.Tensor | None,
        communicator: Communicator,
        record: DispatchRecord,
        receive: Callable[[], torch.Tensor],
        two_phase: bool,
        *dispatch_outputs: torch.Tensor | None,
    ) -> torch.Tensor:
        """`values` are those of `results`, if the weights need a gradient.

        `dispatch_outputs` are inputs only so that the dispatch's backward pass runs on every rank, even on
        one whose `results` don't depend on them.
        """
        ctx.communicator, ctx.record = communicator, record
        ctx.weights_dtype = None if weights is None else weights.dtype
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(values)
        elif two_phase:
            ctx.save_for_backward(_anchor(results))
        return receive()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: torch.Tensor) -> tuple[Any, ...]:
        communicator, record, routing = ctx.communicator, ctx.record, ctx.record.routing
        if record.membership is not communicator.membership:
            raise ValueError("the forward pass is from before rejoin()")
        check_tensor(output_grad, "the gradient of the output")
        # Send each token's gradient to its experts, with the ids and weights that the forward pass recorded.
        handle = communicator.view_handle(record)
        own = communicator.rank, slice(record.tokens)
        experts, weights = handle.experts()[own], handle.weights[own]
        gradients = Dispatch(
            communicator,
            routing,
            output_grad,
            experts,
            weights,
            exact=record.exact,
            single_phase=True,
            row_weights=True,
            forward=record,
        ).receive()
        if communicator.mask_failures and not torch.equal(
            communicator.view_handle(gradients.record).tokens_per_rank, handle.tokens_per_rank
        ):
            raise crossdock.Error("a rank has been masked since the forward pass, so its rows are missing")

        entries = handle.entries_by_row()
        is_valid = entries.any(1, keepdim=True)
        results_grad = gradients.tokens.where(is_valid, 0)
        weights_grad = None
        if ctx.needs_input_grad[1]:
            # A weight's gradient is the dot product of its token's gradient and its expert's result.
            dots = (results_grad.float() * ctx.saved_tensors[0].float()).sum(1, keepdim=True)
            entries_grad = dots.where(entries, 0)
            check_tensor(entries_grad, "the gradient of the weights")
            weights_grad = _sum_gradient(communicator, entries_grad, record, Gradient.OF_WEIGHTS).to(
                ctx.weights_dtype
            )
        if routing.expand and gradients.topk_weights is not None:
            results_grad = (results_grad * gradients.topk_weights[:, None].where(is_valid, 0)).to(
                output_grad.dtype
            )
        return results_grad, weights_grad, *[None] * (len(ctx.needs_input_grad) - 2)
