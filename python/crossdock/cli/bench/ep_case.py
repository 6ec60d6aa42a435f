"""One case of `crossdock bench ep`: its group, its tokens, and the row that it adds to the report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from crossdock.cli.bench.ep_clock import repeated, timed
from crossdock.ep import ExpertGroup, Routed


@dataclass(frozen=True)
class Config:
    device: str
    hidden: int
    num_experts: int
    top_k: int
    decode_tokens: int
    prefill_tokens: int
    transports: list[str] | None
    listen: str | None
    ranks_per_node: int | None

    def node_of(self, rank: int) -> int | None:
        return None if self.ranks_per_node is None else rank // self.ranks_per_node


@dataclass(frozen=True)
class Measurement:
    """One row of the report. The fields are the keys of the JSON.

    Each time is the median of the slowest rank. Bytes and messages are means over the ranks.
    """

    phase: str
    tokens: int
    nodes: int
    what: str
    seconds: float
    between_ranks_bytes: int
    # The time to move each token's row once, at the rate of a large copy that all ranks make together.
    floor_seconds: float
    # These two are counted by the proxies, so the bytes include each message's header and routing.
    between_nodes_bytes: int
    between_nodes_messages: float
    one_way_trips: int
    buffer_bytes: int
    gloo_seconds: float | None


class Case:
    """An expert group, and a batch of random tokens with random routing."""

    def __init__(self, config: Config, device: torch.device, phase: str, tokens: int, **options: Any) -> None:
        self.phase, self.device, self.expands = phase, device, options.get("expand", True)
        self.group = ExpertGroup(
            None,
            config.num_experts,
            config.hidden,
            config.top_k,
            tokens,
            device=device,
            node=config.node_of(dist.get_rank()),
            transports=config.transports,
            listen=config.listen,
            **options,
        )
        self.x = torch.randn(tokens, config.hidden, device=device).bfloat16()
        self.topk_weights, self.topk_idx = torch.rand(tokens, config.num_experts, device=device).topk(
            config.top_k
        )
        ranks = torch.arange(self.group.num_ranks, device=device)
        self.reaches_rank = (self.topk_idx[..., None] // self.group.num_local_experts == ranks).any(1)
        self.nodes: list[int] = self.group.stats()["nodes"]
        self.one_node = max(self.nodes) == 0
        # Between nodes of several ranks, each row passes through a gateway.
        self.trips = 2 if 0 < max(self.nodes) < len(self.nodes) - 1 else 1
        source, target = (torch.ones(1 << 27, dtype=torch.uint8, device=device) for _ in range(2))
        # A copy reads each byte and writes it, so the memory moves twice its size.
        self.seconds_per_byte = timed(repeated(lambda: target.copy_(source), 4), device, 4) / (
            2 * source.nbytes
        )

    def dispatch(self, exact: bool = True) -> Routed:
        return self.group.dispatch(self.x, self.topk_idx, self.topk_weights, exact=exact)

    def verify(self, output: torch.Tensor, factors: torch.Tensor, tolerance: float) -> None:
        """The experts return their input, so each output row is its token times the sum of `factors`."""
        self.group.check()
        expected = self.x.float() * factors.sum(1, keepdim=True)
        if not (output.float() - expected).norm() <= tolerance * expected.norm():
            raise RuntimeError(f"the sums of the {self.phase} case are wrong")

    def traffic_of(self, step: Callable[[], object]) -> tuple[int, float]:
        """Runs the step once, and returns the bytes and the messages that a rank sends to other nodes."""

        def sent_by_all() -> torch.Tensor:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            dist.barrier()  # Every message has been received by now, and so has been counted.
            stats = self.group.stats()
            sent = torch.tensor([stats["proxy_bytes"], stats["proxy_commands"]])
            dist.all_reduce(sent)
            return sent

        before = sent_by_all()
        step()
        nbytes, messages = (sent_by_all() - before).tolist()
        return nbytes // self.group.num_ranks, messages / self.group.num_ranks

    def measurement(
        self,
        what: str,
        step: Callable[[], object],
        seconds: float,
        row_bytes: list[int],
        trips: int,
        gloo_seconds: float | None = None,
    ) -> Measurement:
        """`row_bytes` has the size of one token's row, for each dispatch or combine in the step."""
        group, expands = self.group, self.expands
        remote_rows = self.reaches_rank.sum() - self.reaches_rank[:, group.rank].sum()
        totals = torch.tensor(
            [int(remote_rows), self.topk_idx.numel() if expands else int(self.reaches_rank.sum())]
        )
        dist.all_reduce(totals)
        between, rows = (int(total) * sum(row_bytes) // group.num_ranks for total in totals)
        floor_bytes = rows + len(row_bytes) * self.x.nbytes
        nbytes, messages = self.traffic_of(step)
        return Measurement(
            phase=self.phase,
            tokens=len(self.x),
            nodes=max(self.nodes) + 1,
            what=what,
            seconds=seconds,
            between_ranks_bytes=between,
            floor_seconds=floor_bytes * self.seconds_per_byte,
            between_nodes_bytes=nbytes,
            between_nodes_messages=messages,
            one_way_trips=trips,
            buffer_bytes=group.stats()["buffer_bytes"],
            gloo_seconds=gloo_seconds,
        )
