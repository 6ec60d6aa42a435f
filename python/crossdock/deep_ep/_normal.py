"""The normal mode of `Buffer`. A rank receives one row for each token that names any of its experts.

`worst` stands for DeepEP's `num_worst_tokens` throughout, and `in_rank` for its `is_token_in_rank`.
"""

from typing import Any

import torch

from crossdock._runtime.tensors import require_tensor
from crossdock.deep_ep._arguments import Bias, checked_biases, round_up, split_tokens, with_scales
from crossdock.deep_ep._bootstrap import Bootstrap
from crossdock.deep_ep._resizable import ResizableGroup
from crossdock.ep._lowlevel import (
    FLOAT_DTYPES,
    ID_DTYPES,
    MAX_TOP_K,
    Capacity,
    Communicator,
    Dispatch,
    DispatchRecord,
    Received,
    Routing,
    Tokens,
    combine,
    dispatch_layout,
    sendable,
    stream_of,
)

NODE_RANKS = 8  # DeepEP's shapes assume this many ranks on each node.
_MAX_DESTINATIONS = MAX_TOP_K - 2  # The two biases of a combine take the rest.


class Handle(tuple[Any, ...]):
    """DeepEP's tuple, with None for its private fields."""

    record: DispatchRecord


class NormalMode:
    def __init__(self, group: ResizableGroup, bootstrap: Bootstrap) -> None:
        self._group, self._bootstrap = group, bootstrap
        self._max_tokens: dict[int, int] = {}  # The routing's `max_tokens` for each value of `worst`.

    def layout(self, topk_idx: torch.Tensor, num_experts: int) -> tuple[Any, ...]:
        ranks, tokens = self._bootstrap.size, topk_idx.shape[0]
        in_rank, per_rank, per_expert, ids = dispatch_layout(topk_idx, num_experts, ranks)
        per_node = None
        if ranks > NODE_RANKS and ranks % NODE_RANKS == 0:
            per_node = in_rank.view(tokens, ranks // NODE_RANKS, NODE_RANKS).any(2).sum(0, dtype=torch.int32)
        # `dispatch` routes by these ids if it gets this mask back unedited.
        vars(in_rank)["_crossdock_origin"] = ids, in_rank._version, num_experts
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
        rows, scales, pair = sendable(*split_tokens(x))
        ranks, device, tokens = self._bootstrap.size, rows.device, rows.shape[0]
        require_tensor("is_token_in_rank", in_rank, (tokens, ranks), [torch.bool], device)
        (experts,) = require_tensor("num_tokens_per_expert", per_expert, (None,), ID_DTYPES, device).shape
        if (topk_idx is None) != (topk_weights is None) or (worst > 0 and topk_idx is None):
            raise ValueError("give topk_idx and topk_weights together; num_worst_tokens needs both")
        if align < 1 or worst < 0:
            raise ValueError("expert_alignment must be positive, and num_worst_tokens not negative")
        if topk_idx is not None:
            require_tensor("topk_idx", topk_idx, (tokens, None), ID_DTYPES, device)
            require_tensor("topk_weights", topk_weights, topk_idx.shape, [torch.float32], device)

        if topk_idx is not None and _is_unedited_layout(in_rank, topk_idx, experts):
            # The mask chooses the ranks, and `topk_idx` may have been edited since. So route by the ids from
            # which the mask was made, and send `topk_idx` along as labels.
            routed_ids = layout_ids(in_rank)
            if routed_ids.is_cuda:
                routed_ids.record_stream(stream_of(device))
            received = self._send(rows, scales, routed_ids, topk_weights, experts, worst, sms, topk_idx)
            extras = received.scales, received.topk_idx, received.topk_weights
            counts = received.host_counts
        else:
            received, extras = self._send_by_mask(
                rows, scales, in_rank, topk_idx, topk_weights, experts, worst, sms
            )
            counts = [] if worst else self._count_on_host(per_expert)

        if ranks > NODE_RANKS:
            handle = Handle((in_rank, *[None] * 5, received.offsets[1:], *[None] * 3))
        else:
            # DeepEP's prefix matrix. Every column gives the row at which each source's tokens end here.
            ends = received.offsets.as_strided((ranks, ranks), (1, 0), 1)
            handle = Handle((ends, None, None, received.source_tokens, in_rank, None))
        handle.record = received.record
        result = (
            with_scales(received.tokens, extras[0], pair),
            *extras[1:],
            counts if align == 1 else [round_up(n, align) for n in counts],
            handle,
        )
        return result, [received.tokens, *extras, received.offsets, received.source_tokens]

    def dispatch_again(self, x: Tokens, handle: Handle, sms: int) -> tuple[tuple[Any, ...], list[Any]]:
        rows, scales, pair = sendable(*split_tokens(x))
        received = self._group.dispatch_again(_record_of(handle), rows, scales, None, sms)
        result = with_scales(received.tokens, received.scales, pair), None, None, None, None
        return result, [received.tokens, received.scales]

    def combine(
        self, x: torch.Tensor, handle: Handle, weights: torch.Tensor | None, bias: Bias, sms: int
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        record = _record_of(handle)
        require_tensor("x", x, (record.rows, None), FLOAT_DTYPES, record.handle.device)
        if weights is not None:
            require_tensor("topk_weights", weights, (record.rows, None), [torch.float32], x.device)
        biases = checked_biases(bias, x, record.tokens)
        communicator = self._group.fit(Capacity.for_rows(x), x.device)
        record = self._group.adopt(record)
        tokens = combine(communicator, x, record, weighted=False, single_phase=True, biases=biases, sms=sms)()
        sums = (
            None
            if weights is None
            else combine(communicator, weights, record, weighted=False, single_phase=True, sms=sms)()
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
    ) -> Received:
        """Dispatches, and grows the buffer if it must.

        No rank knows how many tokens the others have. One that has too many says so in the dispatch itself,
        and then all ranks grow and dispatch again.
        """
        group, ranks, top_k = self._group, self._bootstrap.size, ids.shape[1]

        def capacity(tokens: int) -> Capacity:
            pooled = 0 if worst else tokens * min(top_k, ranks)
            return Capacity.for_rows(rows, scales, tokens, experts, pooled)

        def send(communicator: Communicator) -> Received:
            # Another rank may be replaying this call from an older graph, so it keeps that graph's size.
            if not worst or self._max_tokens.get(worst) not in group.captured_tokens:
                self._max_tokens[worst] = group.capacity.tokens
            if worst and len(rows) > self._max_tokens[worst]:
                raise ValueError(
                    _too_many_tokens(len(rows), worst, self._max_tokens[worst], group.capacity.tokens)
                )
            routing = Routing(experts, top_k, self._max_tokens[worst], expand=False)
            options: dict[str, Any] = {"rows": worst} if worst else {"may_overflow": True}
            return Dispatch(
                communicator,
                routing,
                rows,
                ids,
                weights,
                exact=not worst,
                single_phase=True,
                input_scales=scales,
                labels=labels,
                source_tokens=True,
                sms=sms,
                **options,
            ).receive()

        least = _with_headroom(-(-worst // ranks))
        enough = capacity(max(_with_headroom(rows.shape[0]), least))
        if group.communicator is None:
            received = send(group.grow(enough, rows.device))
        else:
            # Every rank must ask `fit` for the same capacity, so this rank's token count plays no part.
            received = send(group.fit(capacity(max(group.capacity.tokens, least)), rows.device))
        return send(group.grow(enough, rows.device)) if received.overflowed else received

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
    ) -> tuple[Received, tuple[Any, Any, Any]]:
        """Routes by a mask alone, treating each rank as one expert. The ids and weights travel as scales."""
        ranks = self._bootstrap.size
        if ranks > _MAX_DESTINATIONS and len(rows) and int(in_rank.sum(1).max()) > _MAX_DESTINATIONS:
            raise ValueError(f"is_token_in_rank may send a token to at most {_MAX_DESTINATIONS} ranks")
        destinations = torch.arange(ranks, device=rows.device).where(in_rank, -1)
        destinations = destinations.topk(min(ranks, _MAX_DESTINATIONS), dim=1).values
        payloads = scales, None if topk_idx is None else topk_idx.int(), topk_weights
        words = [part.contiguous().view(torch.int32) for part in payloads if part is not None]
        received = self._send(
            rows, torch.cat(words, 1) if words else None, destinations, None, ranks, worst, sms
        )
        if received.scales is None:
            return received, (None, None, None)

        parts = iter(received.scales.split_with_sizes([part.shape[1] for part in words], 1))
        received_scales, ids, weights = (
            None if part is None else next(parts).contiguous().view(part.dtype) for part in payloads
        )
        if ids is None or weights is None:
            return received, (received_scales, None, None)
        local = experts // ranks
        ids = ids.long() - self._bootstrap.rank * local
        is_valid = torch.arange(len(ids), device=ids.device)[:, None] < received.offsets[-1]
        ours = is_valid & (ids >= 0) & (ids < local)
        return received, (received_scales, ids.where(ours, -1), weights.where(ours, 0))

    def _count_on_host(self, per_expert: torch.Tensor) -> list[int]:
        """Sums every rank's counts for this rank's experts, through the bootstrap."""
        everyone = torch.tensor(
            self._bootstrap.exchange(per_expert.tolist(), per_expert.device), device="cpu"
        )
        counts: list[int] = everyone.sum(0).view(self._bootstrap.size, -1)[self._bootstrap.rank].tolist()
        return counts


def _too_many_tokens(tokens: int, worst: int, most: int, capacity: int) -> str:
    """The message for a call with `worst`. It never waits for the device, so it can't agree on a new size."""
    start = f"there are {tokens} tokens, and a call with num_worst_tokens={worst} has room for {most}"
    if most < capacity:
        return (
            f"{start}: it keeps the size that it had when a CUDA graph was captured, since another rank "
            "may be replaying that. Make the largest dispatch before the first capture, or give another "
            "num_worst_tokens on every rank"
        )
    return (
        f"{start}: it can't grow the buffer for one rank. Dispatch that many without num_worst_tokens "
        "first, or make it at least the ranks times the most tokens of a rank"
    )


def _with_headroom(tokens: int) -> int:
    """Rounds a token count up, so that a slightly larger batch doesn't make the buffer grow again."""
    return round_up(tokens, 1024) if tokens > 1024 else max(64, 1 << (tokens - 1).bit_length())


def layout_ids(in_rank: torch.Tensor) -> torch.Tensor:
    """The copy of `topk_idx` that a layout's mask was made from."""
    routed_ids: torch.Tensor = vars(in_rank)["_crossdock_origin"][0]
    return routed_ids


def _is_unedited_layout(in_rank: torch.Tensor, topk_idx: torch.Tensor, experts: int) -> bool:
    """Whether the mask comes from `layout`, for the same shapes, and has not been edited since."""
    routed_ids, *rest = vars(in_rank).get("_crossdock_origin", (None,))
    return (
        routed_ids is not None
        and not in_rank.is_inference()
        and rest == [in_rank._version, experts]
        and (routed_ids.shape, routed_ids.device) == (topk_idx.shape, topk_idx.device)
    )


def _record_of(handle: Handle) -> DispatchRecord:
    if not isinstance(handle, Handle):
        raise TypeError("handle must be the one that dispatch() returned")
    return handle.record
