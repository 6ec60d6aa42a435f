"""Gradients. That of a dispatch is a combine, and that of a combine is a dispatch along the same route."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

import crossdock
from crossdock.ep._calls import Arrival, Dispatch, combine
from crossdock.ep._rank import Rank, Route


class Unchanged:
    """A tensor joins the graph only when its call is waited for, so it must be as it was when it was sent."""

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


class Dispatched(torch.autograd.Function):
    """Joins rows that have arrived to the tokens and weights that every rank sent."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weights: torch.Tensor, rank: Rank, arrival: Arrival
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        ctx.rank, ctx.route, ctx.topk_idx, ctx.weights_dtype = (
            rank,
            arrival.route,
            arrival.topk_idx,
            weights.dtype,
        )
        if arrival.scales is not None:
            ctx.mark_non_differentiable(arrival.tokens)
        return arrival.tokens, arrival.topk_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_rows: torch.Tensor, of_row_weights: torch.Tensor | None) -> tuple[Any, ...]:
        of_x = of_weights = None
        if ctx.needs_input_grad[0]:
            of_x = combine(ctx.rank, of_rows, ctx.route, weighted=False, fused=True)()
        if ctx.needs_input_grad[1] and of_row_weights is not None:
            ours = of_row_weights.where(ctx.topk_idx >= 0, 0)
            of_weights = combine(ctx.rank, ours, ctx.route, weighted=False, fused=True)().to(
                ctx.weights_dtype
            )
        return of_x, of_weights, None, None


class Combined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        results: torch.Tensor,
        weights: torch.Tensor | None,
        rank: Rank,
        route: Route,
        receive: Callable[[], torch.Tensor],
        *arrived: torch.Tensor | None,
    ) -> torch.Tensor:
        """`arrived` makes the dispatch's backward run on every rank, even where `results` doesn't use it."""
        ctx.rank, ctx.route, ctx.weights_dtype = rank, route, None if weights is None else weights.dtype
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(results)
        return receive()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[Any, ...]:
        rank, route, routing = ctx.rank, ctx.route, ctx.route.routing
        if route.membership is not rank.membership:
            raise ValueError("the forward pass is from before rejoin()")
        table = rank.table(route)
        experts, rows, weights = table.live_experts(), table.rows, table.weights
        own = rank.index, slice(route.tokens)
        again = Dispatch(
            rank, routing, of_output, experts[own], weights[own], exact=route.exact, fused=True
        ).receive()
        if rank.masks and not torch.equal(rank.table(again.route).sent, table.sent):
            raise crossdock.Error("a rank has been masked since the forward pass, so its rows are missing")

        # Entries of other ranks' experts all go to one row more, which is dropped.
        index = (
            rows.where(
                experts.div(routing.num_experts // rank.ranks, rounding_mode="floor") == rank.index,
                route.rows,
            )
            .flatten()
            .long()
        )

        def by_row(values: torch.Tensor) -> torch.Tensor:
            return values.new_zeros(route.rows + 1).scatter_(0, index, values.flatten())[:-1, None]

        of_results = again.tokens.where(by_row(experts >= 0), 0)
        of_weights = None
        if ctx.needs_input_grad[1]:
            slots = by_row(torch.arange(routing.top_k, device=rank.device).expand_as(rows))
            dots = (of_results.float() * ctx.saved_tensors[0].float()).sum(1, keepdim=True)
            spread = dots.new_zeros(route.rows, routing.top_k).scatter_(1, slots, dots)
            of_weights = combine(rank, spread, route, weighted=False, fused=True)().to(ctx.weights_dtype)
        if routing.expand:
            of_results = (of_results * by_row(weights)).to(of_output.dtype)
        return of_results, of_weights, *[None] * (len(ctx.needs_input_grad) - 2)
