"""Gradients. That of a dispatch is a combine, and that of a combine is a dispatch along the same route."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

import crossdock
from crossdock._runtime.tensors import check_tensor
from crossdock.ep._calls import Arrival, Dispatch, Gradient, combine
from crossdock.ep._modes import outside_modes
from crossdock.ep._rank import Rank, Route


class Unchanged:
    """For a tensor that autograd takes up later, and that must then be as it was when it was sent."""

    def __init__(self, **tensors: torch.Tensor | None) -> None:
        self._versions = [
            (name, tensor, tensor._version)
            for name, tensor in tensors.items()
            if tensor is not None and not tensor.is_inference()
        ]

    def check(self) -> None:
        for name, tensor, version in self._versions:
            if tensor._version != version:
                raise ValueError(
                    f"{name} has been changed in place since it was sent, so its gradient would be wrong"
                )


@outside_modes
def _anchor(like: torch.Tensor) -> torch.Tensor:
    """A checkpoint recomputes only up to the last tensor that was saved. Saving this one at a call's second
    half keeps it from stopping between the halves."""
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
    """A stand-in with no values, whose gradient goes to the tensor as it is now, despite later edits."""
    return _Edge.apply(tensor) if tensor.requires_grad else tensor.detach()  # type: ignore[no-untyped-call]


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """A part of a buffer is copied, since its version would also count the edits of the other parts."""
    is_part = tensor._base is not None and tensor._base.numel() > tensor.numel()
    return tensor.detach().clone() if is_part else tensor.detach()


def _sum_gradient(rank: Rank, rows: torch.Tensor, route: Route, gradient: Gradient) -> torch.Tensor:
    return combine(rank, rows, route, weighted=False, fused=True, gradient=gradient)()


class Dispatched(torch.autograd.Function):
    """Joins rows that have arrived to the tokens and weights that every rank sent."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weights: torch.Tensor, rank: Rank, arrival: Arrival, split: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        ctx.rank, ctx.route, ctx.topk_idx, ctx.weights_dtype = (
            rank,
            arrival.route,
            arrival.topk_idx,
            weights.dtype,
        )
        if split:
            ctx.save_for_backward(_anchor(arrival.counts))
        if arrival.scales is not None:
            ctx.mark_non_differentiable(arrival.tokens)
        return arrival.tokens, arrival.topk_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_rows: torch.Tensor, of_row_weights: torch.Tensor | None) -> tuple[Any, ...]:
        check_tensor(of_rows, "the gradient of the rows")
        of_x = of_weights = None
        if ctx.needs_input_grad[0]:
            of_x = _sum_gradient(ctx.rank, of_rows, ctx.route, Gradient.OF_TOKENS)
        if ctx.needs_input_grad[1] and of_row_weights is not None:
            check_tensor(of_row_weights, "the gradient of the rows' weights")
            ours = of_row_weights.where(ctx.topk_idx >= 0, 0)
            of_weights = _sum_gradient(ctx.rank, ours, ctx.route, Gradient.OF_WEIGHTS).to(ctx.weights_dtype)
        return of_x, of_weights, None, None, None


class Combined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        results: torch.Tensor,
        weights: torch.Tensor | None,
        values: torch.Tensor | None,
        rank: Rank,
        route: Route,
        receive: Callable[[], torch.Tensor],
        split: bool,
        *arrived: torch.Tensor | None,
    ) -> torch.Tensor:
        """`values` are those of `results`, if the weights need a gradient.

        `arrived` makes the dispatch's backward run on every rank, even where `results` doesn't use it.
        """
        ctx.rank, ctx.route, ctx.weights_dtype = rank, route, None if weights is None else weights.dtype
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(values)
        elif split:
            ctx.save_for_backward(_anchor(results))
        return receive()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[Any, ...]:
        rank, route, routing = ctx.rank, ctx.route, ctx.route.routing
        if route.membership is not rank.membership:
            raise ValueError("the forward pass is from before rejoin()")
        check_tensor(of_output, "the gradient of the output")
        table = rank.table(route)
        own = rank.index, slice(route.tokens)
        experts, weights = table.live_experts()[own], table.weights[own]
        again = Dispatch(
            rank,
            routing,
            of_output,
            experts,
            weights,
            exact=route.exact,
            fused=True,
            row_weights=True,
            forward=route,
        ).receive()
        if rank.masks and not torch.equal(rank.table(again.route).sent, table.sent):
            raise crossdock.Error("a rank has been masked since the forward pass, so its rows are missing")

        entries = table.entries_by_row(rank.index, route)
        live = entries.any(1, keepdim=True)
        of_results = again.tokens.where(live, 0)
        of_weights = None
        if ctx.needs_input_grad[1]:
            dots = (of_results.float() * ctx.saved_tensors[0].float()).sum(1, keepdim=True)
            spread = dots.where(entries, 0)
            check_tensor(spread, "the gradient of the weights")
            of_weights = _sum_gradient(rank, spread, route, Gradient.OF_WEIGHTS).to(ctx.weights_dtype)
        if routing.expand and again.topk_weights is not None:
            of_results = (of_results * again.topk_weights[:, None].where(live, 0)).to(of_output.dtype)
        return of_results, of_weights, *[None] * (len(ctx.needs_input_grad) - 2)
