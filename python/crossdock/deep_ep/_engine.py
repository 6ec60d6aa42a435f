"""The engine behind a buffer. DeepEP's constructors don't know the shapes, so the first call makes it."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import crossdock
from crossdock import _native
from crossdock.deep_ep._streams import Streams
from crossdock.ep._calls import SCALE_CHANNELS
from crossdock.ep._rank import AllGather, Rank, Route, all_gather_of

DEFAULT_TIMEOUT = 100.0  # DeepEP's


class Room(NamedTuple):
    """The most that calls may have."""

    tokens: int
    row_bytes: int
    experts: int
    pool_bytes: int = 0

    @staticmethod
    def for_rows(
        x: torch.Tensor, scale_words: int, tokens: int, experts: int, pooled_rows: int = 0
    ) -> "Room":
        # Results come back in two bytes at least, and the engine has a scale for each 128 of those.
        row_bytes = max(x.shape[1] * max(x.dtype.itemsize, 2), 2 * SCALE_CHANNELS * (scale_words - 1))
        # This round's rows and the last's, under uneven routing; the rest come from torch.
        return Room(
            tokens,
            row_bytes,
            experts,
            2 * (pooled_rows + pooled_rows // 8 + 1) * row_bytes if pooled_rows else 0,
        )


class Members:
    """A torch process group, or an mpi4py communicator."""

    def __init__(self, group: Any, comm: Any = None) -> None:
        if not hasattr(comm if group is None else group, "allgather"):
            raise ValueError("give a torch.distributed process group, or an mpi4py communicator as `comm`")
        self._group, self._comm = group, comm
        self.rank: int = comm.Get_rank() if group is None else group.rank()
        self.size: int = comm.Get_size() if group is None else group.size()

    def all_gather(self, device: torch.device) -> AllGather:
        gather: AllGather = (
            self._comm.allgather if self._group is None else all_gather_of(self._group, device)
        )
        return gather

    def exchange(self, value: Any, device: torch.device) -> list[Any]:
        return [json.loads(one) for one in self.all_gather(device)(json.dumps(value).encode())]


class Engine:
    def __init__(
        self, members: Members, streams: Streams, timeout: float | None = None, masks: bool = False
    ) -> None:
        self._members, self._streams, self._masks = members, streams, masks
        self._timeout = (
            DEFAULT_TIMEOUT if timeout is None and not os.environ.get("CROSSDOCK_TIMEOUT") else timeout
        )
        self.rank: Rank | None = None
        self.room = Room(0, 0, 0)
        self.on_start: Callable[[Rank], None] | None = None
        self._outgrown: list[Rank] = []  # those that graphs may still use
        self._memberships: set[object] = set()  # of all that it has outgrown
        self._destroyed = False

    def fit(self, room: Room, device: torch.device) -> Rank:
        """All ranks must ask for the same room, so that all grow together."""
        if self.rank is None or any(wanted > there for wanted, there in zip(room, self.room, strict=True)):
            return self.grow(room, device)
        return self.on(device)

    def on(self, device: torch.device) -> Rank:
        self._require_open()
        if self.rank is None or self.rank.device != device:
            raise ValueError(f"the tensors are on {device}, and this buffer has dispatched none there")
        return self.rank

    def grow(self, room: Room, device: torch.device) -> Rank:
        """Ranks may ask for different rooms, and get the largest."""
        self._require_open()
        if self.rank is not None:
            self.on(device).native.check()
            self._memberships.add(self.rank.membership)
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "the buffer must be set up for this shape first: make the call once before capturing it"
            )
        room = Room(*map(max, *self._members.exchange(room, device), self.room))
        if self.rank is not None and self.rank.captured:
            self._outgrown.append(self.rank)
        self.rank = None  # so that it is closed as the next is made, unless a hook still needs it

        options = _native.ExpertOptions()
        options.rank, options.top_k, options.mask_failures = (
            self._members.rank,
            _native.MAX_TOP_K,
            self._masks,
        )
        options.max_tokens, options.hidden, options.num_experts = (
            room.tokens,
            room.row_bytes // 2,
            room.experts,
        )
        options.pool_bytes = room.pool_bytes
        options.set_endpoint(device, None, None, self._timeout)
        self.rank, self.room = Rank(self._members.all_gather(device), options, device), room
        self.rank.lend = self._streams.lend
        if self.on_start:
            self.on_start(self.rank)
        return self.rank

    def adopt(self, route: Route) -> Route:
        """A handle outlives the engine that made it, since it says all that its combines need."""
        rank = self.on(route.handle.device)
        if route.membership in self._memberships:
            return replace(route, membership=rank.membership)
        if route.membership is not rank.membership:
            raise ValueError("the handle is another buffer's, or from before its masks were cleaned")
        return route

    def has_failed(self) -> bool:
        try:
            if self.rank is not None:
                self.rank.native.check()
        except crossdock.Error:
            return True
        return False

    def destroy(self) -> None:
        ranks = [rank for rank in (*self._outgrown, self.rank) if rank is not None]
        self._destroyed, self.rank, self._outgrown = True, None, []
        for step in (Rank.leave, Rank.close):
            for rank in ranks:
                step(rank)
        self._streams.forget()

    def _require_open(self) -> None:
        if self._destroyed:
            raise ValueError("the buffer has been destroyed")


def with_scales(rows: torch.Tensor, scales: torch.Tensor | None) -> Any:
    return rows if scales is None else (rows, scales)


def round_up(value: Any, unit: int) -> Any:
    return value if unit == 1 else (value + unit - 1) // unit * unit
