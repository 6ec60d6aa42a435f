"""The engine behind a buffer. DeepEP's constructors don't know the shapes, so the first call makes it."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import crossdock
from crossdock import _native
from crossdock.ep._calls import SCALE_CHANNELS, Dispatch
from crossdock.ep._modes import outside_modes
from crossdock.ep._process_group import AllGather, all_gather_of, is_timeout_set, timeout_of
from crossdock.ep._rank import Rank, Route, Routing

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
        # This round's rows, the last's, and those that a stream still reads; the rest come from torch.
        return Room(
            tokens,
            row_bytes,
            experts,
            3 * (pooled_rows + pooled_rows // 8 + 1) * row_bytes if pooled_rows else 0,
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

    def timeout(self, device: torch.device) -> float:
        return timeout_of(self._group, device)

    def exchange(self, value: Any, device: torch.device) -> list[Any]:
        return [json.loads(one) for one in self.all_gather(device)(json.dumps(value).encode())]


@outside_modes
def dispatch_nothing(rank: Rank, dtype: torch.dtype, exact: bool) -> None:
    """A barrier. A rank that makes any other call, or gives another dtype, fails the group."""
    nothing = rank.empty(dtype, 0, 1)
    routing = Routing(rank.ranks, 1, 1, expand=False)
    Dispatch(rank, routing, nothing, nothing, None, exact=exact, fused=True, sms=1).receive()


class Engine:
    def __init__(self, members: Members, timeout: float | None = None, masks: bool = False) -> None:
        self._members, self._masks = members, masks
        self._waits_for_late_ranks = not is_timeout_set(timeout)
        self._timeout = DEFAULT_TIMEOUT if self._waits_for_late_ranks else timeout
        self.rank: Rank | None = None
        self.room = Room(0, 0, 0)
        self.on_start: Callable[[Rank], None] | None = None
        # The `tokens` of the rooms that it has outgrown while some rank had a graph.
        self.captured_tokens: set[int] = set()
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
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "the buffer must be set up for this shape first: make the call once before capturing it"
            )
        state = (False, False) if self.rank is None else self._agree_to_grow(self.on(device))
        answers = self._members.exchange([*room, *state], device)
        *sizes, captured, in_flight = map(max, zip(*answers, strict=True))
        room = Room(*map(max, sizes, self.room))
        if captured and in_flight:
            raise ValueError(
                "a buffer that has been captured in a graph can't grow while a call is in flight: "
                "call the hook first, on every rank"
            )

        if self.rank is not None:
            self._memberships.add(self.rank.membership)
        all_gather, options = self._members.all_gather(device), self._options(room, device)
        if self.rank is not None and captured:
            self.captured_tokens.add(self.room.tokens)
            self.rank.rejoin(all_gather, options)  # which takes the graphs along
        else:
            self.rank = None  # so that it is closed as the next is made, unless a hook still needs it
            self.rank = Rank(all_gather, options, device)
        self.room = room
        if self.on_start:
            self.on_start(self.rank)
        return self.rank

    def rejoin(self, rank: Rank) -> None:
        rank.rejoin(self._members.all_gather(rank.device), self._options(self.room, rank.device))

    @staticmethod
    def _agree_to_grow(rank: Rank) -> tuple[bool, bool]:
        """In the engine, so that no rank waits in the process group for others that see no need to grow.

        Returns whether this rank has captured a call, and whether it has one in flight.
        """
        dispatch_nothing(rank, torch.uint8, exact=True)
        facts = rank.native.facts()
        if facts["masked"]:
            raise crossdock.Error(
                f"the buffer can't grow for this call while rank {facts['masked'][0]} is masked: "
                "make the largest call first"
            )
        return rank.captured, facts["in_flight"]

    def _options(self, room: Room, device: torch.device) -> _native.ExpertOptions:
        options = _native.ExpertOptions()
        options.rank, options.mask_failures = self._members.rank, self._masks
        options.max_tokens, options.hidden = room.tokens, room.row_bytes // 2
        options.num_experts, options.top_k = room.experts, _native.MAX_TOP_K
        options.pool_bytes = room.pool_bytes
        options.set_endpoint(device, None, None, self._timeout)
        if self._waits_for_late_ranks:
            options.set_late_timeout(self._members.timeout(device))
        return options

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
        self._destroyed, rank, self.rank = True, self.rank, None
        if rank is not None:
            rank.close()

    def _require_open(self) -> None:
        if self._destroyed:
            raise ValueError("the buffer has been destroyed")


def with_scales(rows: torch.Tensor, scales: torch.Tensor | None) -> Any:
    return rows if scales is None else (rows, scales)


def round_up(value: Any, unit: int) -> Any:
    return value if unit == 1 else (value + unit - 1) // unit * unit
