"""What `ElasticBuffer.dispatch` returns for its combines."""

import torch

from crossdock.deep_ep._engine import round_up
from crossdock.ep._calls import Arrival
from crossdock.ep._rank import Rank


class EPHandle:
    """Fields that few programs read are worked out from the engine's handle whenever they are read."""

    token_metadata_at_forward = None
    channel_linked_list = None

    def __init__(
        self, rank: Rank, arrival: Arrival, topk_idx: torch.Tensor, align: int, num_sms: int
    ) -> None:
        self._route = route = arrival.route
        self._table, self._rank = rank.table(route), rank.index
        self._source_ends = None if route.routing.expand else arrival.offsets[1:]
        self._metadata: torch.Tensor | None = None
        self.do_expand, self.num_experts = route.routing.expand, route.routing.num_experts
        self.num_max_tokens_per_rank = route.routing.max_tokens
        self.expert_alignment, self.num_sms, self.topk_idx = align, num_sms, topk_idx
        self.num_recv_tokens_per_expert_list = [round_up(count, align) for count in arrival.host_counts]
        self.num_unaligned_recv_tokens_per_expert = arrival.counts
        if self.do_expand:
            self.psum_num_recv_tokens_per_expert = arrival.offsets[:-1] + arrival.counts
        else:
            self.psum_num_recv_tokens_per_expert = round_up(arrival.counts, align).cumsum(
                0, dtype=torch.int32
            )

    @property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> torch.Tensor:
        if self._source_ends is not None:
            return self._source_ends
        return self._is_local().any(2).sum(1).cumsum(0, dtype=torch.int32)

    @property
    def num_recv_tokens(self) -> int:
        if not self._route.exact:
            return len(self._table.sent) * self.num_max_tokens_per_rank
        return int(self.psum_num_recv_tokens_per_scaleup_rank[-1]) if self.do_expand else self._route.rows

    @property
    def num_expanded_tokens(self) -> int:
        if self.do_expand:
            return self._route.rows
        if self._route.exact:
            return sum(self.num_recv_tokens_per_expert_list)
        local, align = self.num_experts // len(self._table.sent), self.expert_alignment
        return int(
            round_up(self._route.rows * min(self._route.routing.top_k, local) + (align - 1) * local, align)
        )

    @property
    def recv_src_metadata(self) -> torch.Tensor:
        """For each token that has come: its source and index as one number, a 0, and each entry's row."""
        if self._metadata is not None:
            return self._metadata
        local = self._is_local().flatten(0, 1)
        came = local.logical_not().all(1).to(torch.uint8).argsort(stable=True)[: self.num_recv_tokens]
        rows = self._table.rows.flatten(0, 1).where(local, -1)[came]
        sources = came.int()[:, None]
        return torch.cat(
            [sources, torch.zeros_like(sources), rows if self.do_expand else torch.full_like(rows, -1)], 1
        )

    @recv_src_metadata.setter
    def recv_src_metadata(self, metadata: torch.Tensor) -> None:
        self._metadata = metadata

    @property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        return self._table.rows[self._rank, : self._route.tokens].clone()  # the engine trusts its own

    def _is_local(self) -> torch.Tensor:
        """By source, token and k."""
        return self._table.is_local(self._rank, self._route)

    def _by_entry(self, weights: torch.Tensor) -> torch.Tensor:
        """Each row's weights for this rank's experts, in their columns, and zero in the rest."""
        chosen = self._table.entries_by_row(self._rank, self._route)
        return (weights[:, None] if self.do_expand else weights).where(chosen, 0)
