"""`Buffer`'s normal mode: a row for each token and rank."""

from typing import Any

import torch

from crossdock import _native
from crossdock._runtime.devices import current_stream
from crossdock.deep_ep._checks import FLOATS, IDS, Bias, Tokens, biases_of, split_tokens
from crossdock.deep_ep._engine import Engine, Members, Room, round_up, with_scales
from crossdock.ep._calls import Arrival, Dispatch, combine
from crossdock.ep._checks import require
from crossdock.ep._rank import Rank, Route, Routing, stream_of

NODE_RANKS = 8  # DeepEP's shapes assume it
_MOST_DESTINATIONS = _native.MAX_TOP_K - 2  # which leaves room for biases


class Handle(tuple[Any, ...]):
    """DeepEP's tuple, with None for its private fields."""

    route: Route


class Normal:
    def __init__(self, engine: Engine, members: Members) -> None:
        self._engine, self._members = engine, members
        self._max_tokens: dict[int, int] = {}  # of the calls with each `num_worst_tokens`

    def layout(self, topk_idx: torch.Tensor, num_experts: int) -> tuple[Any, ...]:
        ranks, ids, device = self._members.size, topk_idx.long().contiguous(), topk_idx.device
        if not 1 <= num_experts <= _native.MAX_EXPERTS:  # before it sizes a tensor
            raise ValueError(f"num_experts must be from 1 to {_native.MAX_EXPERTS}, not {num_experts}")
        tokens, top_k = ids.shape
        per_rank = torch.empty(ranks, dtype=torch.int32, device=device)
        per_expert = torch.empty(num_experts, dtype=torch.int32, device=device)
        with torch.inference_mode(False):  # so that it has a version, which shows an edit
            in_rank = torch.empty(tokens, ranks, dtype=torch.bool, device=device)
        counted = torch.empty_like(ids)
        outputs = in_rank.data_ptr(), per_rank.data_ptr(), per_expert.data_ptr(), counted.data_ptr()
        stream = current_stream(device.index) if ids.is_cuda else 0
        _native.count_up(
            ids.data_ptr(), tokens, top_k, num_experts, ranks, *outputs, ids.get_device(), stream
        )
        per_node = None
        if ranks > NODE_RANKS and ranks % NODE_RANKS == 0:
            per_node = in_rank.view(tokens, ranks // NODE_RANKS, NODE_RANKS).any(2).sum(0, dtype=torch.int32)
        vars(in_rank)["_crossdock_origin"] = counted, in_rank._version, num_experts
        return per_rank, per_node, per_expert, in_rank

    def dispatch(
        self,
        x: Tokens,
        in_rank: torch.Tensor,
        per_expert: torch.Tensor,
        topk_idx: torch.Tensor | None,
        topk_weights: torch.Tensor | None,
        align: int,
        worst: int,
        sms: int,
    ) -> tuple[tuple[Any, ...], list[Any]]:
        rows, scales = split_tokens(x)
        ranks, device, tokens = self._members.size, rows.device, rows.shape[0]
        require("is_token_in_rank", in_rank, (tokens, ranks), [torch.bool], device)
        (experts,) = require("num_tokens_per_expert", per_expert, (None,), IDS, device).shape
        if (topk_idx is None) != (topk_weights is None) or (worst > 0 and topk_idx is None):
            raise ValueError("give topk_idx and topk_weights together; num_worst_tokens needs both")
        if align < 1 or worst < 0:
            raise ValueError("expert_alignment must be positive, and num_worst_tokens not negative")
        if topk_idx is not None:
            require("topk_idx", topk_idx, (tokens, None), IDS, device)
            require("topk_weights", topk_weights, topk_idx.shape, [torch.float32], device)

        if topk_idx is not None and _is_as_laid_out(in_rank, topk_idx, experts):
            # The mask chooses the ranks, whatever `topk_idx` holds now; the layout's own ids stand for it.
            counted = counted_ids(in_rank)
            if counted.is_cuda:
                counted.record_stream(stream_of(device))
            arrival = self._send(rows, scales, counted, topk_weights, experts, worst, sms, topk_idx)
            received = arrival.scales, arrival.topk_idx, arrival.topk_weights
            counts = arrival.host_counts
        else:
            arrival, received = self._send_by_mask(
                rows, scales, in_rank, topk_idx, topk_weights, experts, worst, sms
            )
            counts = [] if worst else self._count_on_host(per_expert)

        if ranks > NODE_RANKS:
            handle = Handle((in_rank, *[None] * 5, arrival.offsets[1:], *[None] * 3))
        else:
            ends = arrival.offsets.as_strided((ranks, ranks), (1, 0), 1)  # each source's, in every column
            handle = Handle((ends, None, None, arrival.origins, in_rank, None))
        handle.route = arrival.route
        result = (
            with_scales(arrival.tokens, received[0]),
            *received[1:],
            counts if align == 1 else [round_up(n, align) for n in counts],
            handle,
        )
        return result, [arrival.tokens, *received, arrival.offsets, arrival.origins]

    def dispatch_again(self, x: Tokens, handle: Handle, sms: int) -> tuple[tuple[Any, ...], list[Any]]:
        rows, scales = split_tokens(x)
        arrival = redispatch(self._engine, _route_of(handle), rows, scales, None, sms)
        return (with_scales(arrival.tokens, arrival.scales), None, None, None, None), [
            arrival.tokens,
            arrival.scales,
        ]

    def combine(
        self, x: torch.Tensor, handle: Handle, weights: torch.Tensor | None, bias: Bias, sms: int
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        route = _route_of(handle)
        require("x", x, (route.rows, None), FLOATS, route.handle.device)
        if weights is not None:
            require("topk_weights", weights, (route.rows, None), [torch.float32], x.device)
        biases = biases_of(bias, x, route.tokens)
        rank = self._engine.fit(Room.for_rows(x, 0, 0, 0), x.device)
        route = self._engine.adopt(route)
        tokens = combine(rank, x, route, weighted=False, fused=True, biases=biases, sms=sms)()
        sums = (
            None if weights is None else combine(rank, weights, route, weighted=False, fused=True, sms=sms)()
        )
        return (tokens, sums), (tokens, sums)

    def _send(
        self,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        experts: int,
        worst: int,
        sms: int,
        labels: torch.Tensor | None = None,
    ) -> Arrival:
        """Only a rank knows its own tokens. One that has too many says so in the call, and then all grow."""
        engine, ranks, top_k = self._engine, self._members.size, ids.shape[1]

        def room(tokens: int) -> Room:
            pooled = 0 if worst else tokens * min(top_k, ranks)
            return Room.for_rows(rows, 0 if scales is None else scales.shape[1], tokens, experts, pooled)

        def send(rank: Rank) -> Arrival:
            # A call that may meet the replay of an older graph keeps that graph's size.
            if not worst or self._max_tokens.get(worst) not in engine.captured_tokens:
                self._max_tokens[worst] = engine.room.tokens
            if worst and len(rows) > self._max_tokens[worst]:
                raise ValueError(_too_many(len(rows), worst, self._max_tokens[worst], engine.room.tokens))
            routing = Routing(experts, top_k, self._max_tokens[worst], expand=False)
            options: dict[str, Any] = {"rows": worst} if worst else {"may_overflow": True}
            return Dispatch(
                rank,
                routing,
                rows,
                ids,
                weights,
                exact=not worst,
                fused=True,
                scales=scales,
                labels=labels,
                origins=True,
                sms=sms,
                **options,
            ).receive()

        least = _roomy(-(-worst // ranks))
        enough = room(max(_roomy(rows.shape[0]), least))
        first = engine.rank is None
        arrival = send(
            engine.grow(enough, rows.device)
            if first
            else engine.fit(room(max(engine.room.tokens, least)), rows.device)
        )
        return send(engine.grow(enough, rows.device)) if arrival.overflowed else arrival

    def _send_by_mask(
        self,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        in_rank: torch.Tensor,
        topk_idx: torch.Tensor | None,
        topk_weights: torch.Tensor | None,
        experts: int,
        worst: int,
        sms: int,
    ) -> tuple[Arrival, tuple[Any, Any, Any]]:
        """Each rank stands for one expert. The real ids and weights travel as further scales."""
        ranks = self._members.size
        if ranks > _MOST_DESTINATIONS and len(rows) and int(in_rank.sum(1).max()) > _MOST_DESTINATIONS:
            raise ValueError(f"is_token_in_rank may send a token to at most {_MOST_DESTINATIONS} ranks")
        destinations = torch.arange(ranks, device=rows.device).where(in_rank, -1)
        destinations = destinations.topk(min(ranks, _MOST_DESTINATIONS), dim=1).values
        payloads = scales, None if topk_idx is None else topk_idx.int(), topk_weights
        words = [part.contiguous().view(torch.int32) for part in payloads if part is not None]
        arrival = self._send(
            rows, torch.cat(words, 1) if words else None, destinations, None, ranks, worst, sms
        )
        if arrival.scales is None:
            return arrival, (None, None, None)

        parts = iter(arrival.scales.split_with_sizes([part.shape[1] for part in words], 1))
        got_scales, ids, weights = (
            None if part is None else next(parts).contiguous().view(part.dtype) for part in payloads
        )
        if ids is None or weights is None:
            return arrival, (got_scales, None, None)
        local = experts // ranks
        ids = ids.long() - self._members.rank * local
        live = torch.arange(len(ids), device=ids.device)[:, None] < arrival.offsets[-1]
        ours = live & (ids >= 0) & (ids < local)
        return arrival, (got_scales, ids.where(ours, -1), weights.where(ours, 0))

    def _count_on_host(self, per_expert: torch.Tensor) -> list[int]:
        everyone = torch.tensor(self._members.exchange(per_expert.tolist(), per_expert.device), device="cpu")
        counts: list[int] = everyone.sum(0).view(self._members.size, -1)[self._members.rank].tolist()
        return counts


def redispatch(
    engine: Engine,
    route: Route,
    rows: torch.Tensor,
    scales: torch.Tensor | None,
    weights: torch.Tensor | None,
    sms: int,
) -> Arrival:
    """Other values along an earlier route. The rows are known, so nothing waits for the device."""
    require("x", rows, (route.tokens, None), None, route.handle.device)
    engine.adopt(route)
    rank = engine.fit(Room.for_rows(rows, 0 if scales is None else scales.shape[1], 0, 0), rows.device)
    rank.enter(route)
    experts = rank.table(route).live_experts()[rank.index, : route.tokens]
    return Dispatch(
        rank,
        route.routing,
        rows,
        experts,
        weights,
        exact=False,
        fused=True,
        scales=scales,
        rows=route.rows,
        row_weights=weights is not None,
        keeps_weights=True,
        sms=sms,
    ).receive()


def _too_many(tokens: int, worst: int, most: int, room: int) -> str:
    """Such a call never waits for the device, so the ranks can't agree on a larger size within it."""
    start = f"there are {tokens} tokens, and a call with num_worst_tokens={worst} has room for {most}"
    if most < room:
        return (
            f"{start}: it keeps the size that it had when a CUDA graph was captured, since another rank "
            "may be replaying that. Make the largest dispatch before the first capture, or give another "
            "num_worst_tokens on every rank"
        )
    return (
        f"{start}: it can't grow the buffer for one rank. Dispatch that many without num_worst_tokens "
        "first, or make it at least the ranks times the most tokens of a rank"
    )


def _roomy(tokens: int) -> int:
    return round_up(tokens, 1024) if tokens > 1024 else max(64, 1 << (tokens - 1).bit_length())


def counted_ids(in_rank: torch.Tensor) -> torch.Tensor:
    """The copy of `topk_idx` that a layout's mask was made from."""
    counted: torch.Tensor = vars(in_rank)["_crossdock_origin"][0]
    return counted


def _is_as_laid_out(in_rank: torch.Tensor, topk_idx: torch.Tensor, experts: int) -> bool:
    """Whether the mask is unedited, and from a layout of that shape."""
    counted, *rest = vars(in_rank).get("_crossdock_origin", (None,))
    return (
        counted is not None
        and not in_rank.is_inference()
        and rest == [in_rank._version, experts]
        and (counted.shape, counted.device) == (topk_idx.shape, topk_idx.device)
    )


def _route_of(handle: Handle) -> Route:
    if not isinstance(handle, Handle):
        raise TypeError("handle must be the one that dispatch() returned")
    return handle.route
