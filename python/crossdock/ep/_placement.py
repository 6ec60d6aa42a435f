"""Which experts each rank holds, when the caller chooses that."""

import hashlib
import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import torch

from crossdock.ep._exchange import Exchange
from crossdock.ep._torch_modes import outside_modes

Experts = Sequence[Sequence[int]] | torch.Tensor

_INVALID = 0  # A rank gives this in place of a digest if its own argument is wrong.


class _Group(Protocol):
    """What a placement reads of its `ExpertGroup`. A rejoin may change most of it."""

    rank: int
    num_ranks: int
    num_experts: int
    num_local_experts: int
    device: torch.device
    _exchange: Exchange


class Placement:
    """Lists the expert in each slot of each rank, or -1. An expert in several slots has replicas.

    Making or updating one is collective, and needs no process group. docs/experts-serving.md is its manual.
    """

    def __init__(self, group: _Group, experts: Experts) -> None:
        self._group = group
        self._shape: tuple[int, int] | None = None  # The ranks, and the slots of each.
        self.update(experts)

    @property
    def local_experts(self) -> list[int]:
        """The expert in each of this rank's slots, or -1."""
        return self.experts[self._group.rank]

    @outside_modes
    def update(self, experts: Experts) -> None:
        """Later calls, and replays of CUDA graphs, use the new placement. An error keeps the old one."""
        group, problem, digest = self._group, None, _INVALID
        shape = group.num_ranks, group.num_local_experts
        try:
            by_rank = _checked(experts, *shape, group.num_experts)
            hashed = hashlib.sha256(repr((group.num_experts, by_rank)).encode()).digest()
            digest = int.from_bytes(hashed[:8], "little", signed=True) | 1
        except (TypeError, ValueError) as error:
            problem = error  # Raising now would leave the other ranks waiting.
        digests = group._exchange.all_gather(digest)
        if problem:
            raise problem
        for rank, theirs in digests.items():
            if theirs == _INVALID:
                raise ValueError(f"rank {rank} has given a placement that is not valid")
        for rank, theirs in digests.items():
            if theirs != digest:
                raise ValueError(f"ranks {group.rank} and {rank} have given different placements")

        with torch.inference_mode(False):
            table = torch.tensor(_table_of(by_rank, group.num_experts), dtype=torch.int32, device="cpu")
            # A graph holds the table's address. If the shape has changed, the graph is no longer valid.
            self._table: torch.Tensor = (
                self._table.copy_(table) if shape == self._shape else table.to(group.device)
            )
        self._shape, self.experts = shape, by_rank

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placement":
        """A copy of a module shares the placement, as it shares the group."""
        return self


def _checked(experts: Experts, ranks: int, slots: int, num_experts: int) -> list[list[int]]:
    """Returns the experts as lists, each padded to `slots` with -1."""
    rows = experts.tolist() if isinstance(experts, torch.Tensor) else experts
    try:
        by_rank = [[operator.index(expert) for expert in row] for row in rows]
    except TypeError:
        raise TypeError("a placement must have a list of whole numbers for each rank") from None
    if len(by_rank) != ranks:
        raise ValueError(f"the placement has {len(by_rank)} ranks, and the group has {ranks}")
    for rank, row in enumerate(by_rank):
        if len(row) > slots:
            raise ValueError(
                f"the placement gives rank {rank} {len(row)} experts, and num_local_experts is {slots}"
            )
        row += [-1] * (slots - len(row))
    placed = {expert for row in by_rank for expert in row}
    if unknown := placed - set(range(-1, num_experts)):
        raise ValueError(f"the placement has the expert id {min(unknown)}, outside -1 to {num_experts - 1}")
    if missing := set(range(num_experts)) - placed:
        raise ValueError(f"the placement gives expert {min(missing)} to no rank")
    return by_rank


def _table_of(by_rank: list[list[int]], num_experts: int) -> list[int]:
    """The table of engine/ep/protocol/slot_mapping.h. The empty slots come last, and fix its length."""
    slots: list[list[int]] = [[] for _ in range(num_experts + 1)]
    for slot, expert in enumerate(expert for row in by_rank for expert in row):
        slots[expert].append(slot)
    starts = accumulate(map(len, slots[:-1]), initial=num_experts + 1)
    return [*starts, *(slot for replicas in slots for slot in replicas)]
