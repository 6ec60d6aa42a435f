"""`Buffer`'s low-latency mode: a slab of rows for each expert, and nothing that waits for the device."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from crossdock._runtime.devices import current_stream
from crossdock.deep_ep._checks import FLOATS, IDS
from crossdock.deep_ep._engine import Engine, Members, Room
from crossdock.ep._calls import Dispatch, Quantize, combine
from crossdock.ep._checks import require
from crossdock.ep._process_group import wait_until
from crossdock.ep._rank import Rank, Route, Routing, stream_of

Hook = Callable[[], None] | None


class Handle(tuple[Any, ...]):
    """DeepEP's tuple: src_info, layout_range, and the most tokens, the hidden size and the experts."""

    route: Route
    received = False


class LowLatency:
    def __init__(self, engine: Engine, members: Members) -> None:
        self._engine, self._members = engine, members
        self._asked: set[int] = set()  # the masks that a new engine starts with
        # For zero_copy: two of each shape take turns, the next one first. Graphs may hold their addresses.
        self._rooms_for_results: dict[tuple[int, ...], deque[torch.Tensor | None]] = {}
        engine.on_start = self._apply_masks

    def dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        max_tokens: int,
        experts: int,
        quantize: Quantize,
        totals: torch.Tensor | None,
        waits: torch.Tensor | None,
        hooked: bool,
    ) -> tuple[tuple[Any, ...], list[Any]]:
        ranks, (_, hidden) = self._members.size, x.shape
        top_k = require("topk_idx", topk_idx, (len(x), None), IDS, x.device).shape[1]
        local, slab = experts // ranks, ranks * max_tokens
        if totals is not None:
            require("cumulative_local_expert_recv_stats", totals, (local,), [torch.int32], x.device)
        waits = self._checked_waits("dispatch_wait_recv_cost_stats", waits, x.device)
        # Each of a token's rows comes back by itself, since only its sender will know the weights.
        rank = self._engine.fit(Room.for_rows(x, 0, max_tokens * top_k, experts), x.device)
        ranges = rank.empty(torch.int64, local, ranks)
        routing = Routing(experts, top_k, max_tokens, expand=True, slabs=True)
        sent = Dispatch(
            rank,
            routing,
            x,
            topk_idx,
            None,
            exact=False,
            fused=not hooked,
            quantize=quantize,
            rows=local * slab,
            origins=True,
            ranges=ranges,
            waits=waits,
        )

        def receive() -> None:
            counts = sent.receive().counts
            handle.received = True
            if totals is not None:
                totals.add_(counts)

        room = sent.early
        assert room is not None
        assert room.origins is not None
        rows: Any = room.tokens.view(local, slab, hidden)
        if room.scales is not None:
            rows = rows, room.scales.view(local, -1, slab).mT
        handle = Handle((room.origins.view(local, slab), ranges, max_tokens, hidden, experts))
        handle.route = room.route
        result = rows, room.counts, handle, _now_or_later(receive, hooked, x.device)
        return result, [room.tokens, room.scales, room.counts, room.origins, ranges]

    def combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: Handle,
        zero_copy: bool,
        out: torch.Tensor | None,
        waits: torch.Tensor | None,
        hooked: bool,
    ) -> tuple[tuple[torch.Tensor, Hook], list[Any]]:
        route = self._engine.adopt(_route_of(handle))
        if not handle.received:
            raise ValueError("the dispatch's hook must be called before its combine")
        rank, hidden = self._engine.on(route.handle.device), handle[3]
        require("x", x, (*handle[0].shape, hidden), FLOATS, rank.device)
        entries = route.tokens, route.routing.top_k
        experts = require("topk_idx", topk_idx, entries, IDS, rank.device).long().contiguous()
        weights = require("topk_weights", topk_weights, entries, FLOATS, rank.device).float().contiguous()
        waits = self._checked_waits("combine_wait_recv_cost_stats", waits, rank.device)
        if zero_copy:
            rooms = self._rooms_for_results.get(x.shape)
            if rooms is None or rooms[0] is None:
                raise ValueError(
                    "with zero_copy, put the results in get_next_low_latency_combine_buffer(handle)"
                )
            x = require("the zero-copy buffer", rooms[0], x.shape, FLOATS, rank.device)
            rooms.rotate()
        if out is None:
            out = rank.empty(x.dtype, route.tokens, hidden)
        else:
            require("out", out, (route.tokens, hidden), [x.dtype], rank.device, written=True)
        receive = combine(
            rank,
            x.flatten(0, 1),
            route,
            weighted=False,
            fused=not hooked,
            apart=True,
            experts=experts,
            weights=weights,
            out=out,
            waits=waits,
        )
        return (out, _now_or_later(receive, hooked, rank.device)), [out]

    def room_for_results(self, handle: Handle) -> torch.Tensor:
        device, hidden = _route_of(handle).handle.device, handle[3]
        shape = *handle[0].shape, hidden
        rooms = self._rooms_for_results.setdefault(shape, deque([None, None]))
        if (room := rooms[0]) is None:
            padded = torch.empty(*shape[:2], hidden + hidden // 64, dtype=torch.bfloat16, device=device)
            room = rooms[0] = padded[..., :hidden]
        return room

    def mask(self, other: int) -> None:
        self._asked.add(other)
        if rank := self._engine.rank:
            rank.native.set_mask(other, True, rank.enter())

    def read_masks(self, status: torch.Tensor) -> None:
        rank = self._engine.rank
        require(
            "mask_status",
            status,
            (self._members.size,),
            [torch.int32],
            rank.device if rank else None,
            written=True,
        )
        if rank:
            rank.native.read_masks(status.data_ptr(), rank.enter())
        else:
            status.copy_(torch.tensor([other in self._asked for other in range(len(status))]))

    def unmask(self, other: int) -> None:
        if (rank := self._engine.rank) and other in self._lift([other], rank):
            raise ValueError(
                f"calls have gone on without rank {other}, so the ranks are out of step: "
                "call low_latency_clean_mask_buffer() on every rank"
            )
        self._asked.discard(other)

    def clean_masks(self) -> None:
        """Only the ranks that masked another know it, so all must ask."""
        self._asked.clear()
        if (rank := self._engine.rank) is None:
            return
        out_of_step = bool(self._lift(range(self._members.size), rank)) or self._engine.has_failed()
        if any(self._members.exchange(out_of_step, rank.device)):
            self._engine.rejoin(rank)

    @staticmethod
    def _lift(others: Iterable[int], rank: Rank) -> list[int]:
        """Returns the ranks that stay masked, since calls have gone on without them."""
        for other in others:
            rank.native.set_mask(other, False, rank.enter())
        if rank.device.type == "cuda":
            wait_until(stream_of(rank.device).query)
            torch.cuda.synchronize(rank.device)
        return list(rank.native.facts()["masked"])

    def _apply_masks(self, rank: Rank) -> None:
        for other in self._asked:
            rank.native.set_mask(other, True, rank.enter())

    def _checked_waits(
        self, name: str, waits: torch.Tensor | None, device: torch.device
    ) -> torch.Tensor | None:
        return (
            None
            if waits is None
            else require(name, waits, (self._members.size,), [torch.int64], device, written=True)
        )


def _now_or_later(receive: Callable[[], object], hooked: bool, device: torch.device) -> Hook:
    """A hook runs on the stream that is current now."""
    if not hooked:
        receive()
        return None
    stream = stream_of(device) if device.type == "cuda" else None

    def hook() -> None:
        if stream is None or stream.cuda_stream == current_stream(device.index):
            receive()
        else:
            with torch.cuda.stream(stream):
                receive()

    return hook


def _route_of(handle: Handle) -> Route:
    if not isinstance(handle, Handle):
        raise TypeError("handle must be the one that low_latency_dispatch() returned")
    return handle.route
