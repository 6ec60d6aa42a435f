"""DeepEP's `EPHandle`, which `ElasticBuffer.dispatch` returns for its combines."""

import torch

from crossdock.deep_ep._arguments import round_up
from crossdock.ep._lowlevel import Communicator, Received


class EPHandle:
    """Has DeepEP's fields. Those that few programs use are computed from the native handle at each read."""

    token_metadata_at_forward = None
    channel_linked_list = None

    def __init__(
        self, communicator: Communicator, received: Received, topk_idx: torch.Tensor, align: int, num_sms: int
    ) -> None:
        self._record = record = received.record
        self._view, self._rank = communicator.view_handle(record), communicator.rank
        self._source_ends = None if record.routing.expand else received.offsets[1:]
        self._metadata: torch.Tensor | None = None
        self.do_expand, self.num_experts = record.routing.expand, record.routing.num_experts
        self.num_max_tokens_per_rank = record.routing.max_tokens
        self.expert_alignment, self.num_sms, self.topk_idx = align, num_sms, topk_idx
        self.num_recv_tokens_per_expert_list = [round_up(count, align) for count in received.host_counts]
        self.num_unaligned_recv_tokens_per_expert = received.counts
        if self.do_expand:
            self.psum_num_recv_tokens_per_expert = received.offsets[:-1] + received.counts
        else:
            self.psum_num_recv_tokens_per_expert = round_up(received.counts, align).cumsum(
                0, dtype=torch.int32
            )

    @property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> torch.Tensor:
        if self._source_ends is not None:
            return self._source_ends
        return self._view.is_local().any(2).sum(1).cumsum(0, dtype=torch.int32)

    @property
    def num_recv_tokens(self) -> int:
        if not self._record.exact:
            return len(self._view.tokens_per_rank) * self.num_max_tokens_per_rank
        return int(self.psum_num_recv_tokens_per_scaleup_rank[-1]) if self.do_expand else self._record.rows

    @property
    def num_expanded_tokens(self) -> int:
        if self.do_expand:
            return self._record.rows
        if self._record.exact:
            return sum(self.num_recv_tokens_per_expert_list)
        local, align = self.num_experts // len(self._view.tokens_per_rank), self.expert_alignment
        return int(
            round_up(self._record.rows * min(self._record.routing.top_k, local) + (align - 1) * local, align)
        )

    @property
    def recv_src_metadata(self) -> torch.Tensor:
        """For each received token: its source and index as one number, then a 0, then each entry's row."""
        if self._metadata is not None:
            return self._metadata
        local = self._view.is_local().flatten(0, 1)
        arrived = local.logical_not().all(1).to(torch.uint8).argsort(stable=True)[: self.num_recv_tokens]
        rows = self._view.rows.flatten(0, 1).where(local, -1)[arrived]
        sources = arrived.int()[:, None]
        return torch.cat(
            [sources, torch.zeros_like(sources), rows if self.do_expand else torch.full_like(rows, -1)], 1
        )

    @recv_src_metadata.setter
    def recv_src_metadata(self, metadata: torch.Tensor) -> None:
        self._metadata = metadata

    @property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        # The engine trusts its handle, so the caller gets a copy.
        return self._view.rows[self._rank, : self._record.tokens].clone()

    def _weights_by_entry(self, weights: torch.Tensor) -> torch.Tensor:
        """Spreads each row's weights over `top_k` columns, with zero for entries that it doesn't serve."""
        chosen = self._view.entries_by_row()
        return (weights[:, None] if self.do_expand else weights).where(chosen, 0)
