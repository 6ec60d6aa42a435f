"""The state of one call on a process group, from when the call is made until it has ended."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple

import torch

import crossdock
from crossdock._runtime.copies import outside_dispatch_modes
from crossdock._runtime.latch import Latch, call_all
from crossdock.distributed._errors import GroupError
from crossdock.distributed._messages import SLOT_BYTES
from crossdock.distributed._streams import still_busy

ANY_RANK = -1

Transfers = list[tuple[int, crossdock.Transfer]]  # Each transfer comes with the rank that it needs.


class Round(NamedTuple):
    """One step of an algorithm: at most one message to each rank, and one from each rank.

    Every tensor is contiguous. None stands for a message with no data. `while_in_flight` is local work to do
    once the messages have been posted.

    With `borrowed`, the tensors of `receives` are not written to. Each rank's item of `borrowed` becomes
    another tensor of that dtype, shape and device, which holds the rank's data until the call ends. That
    saves the copy out of a slot.
    """

    sends: Mapping[int, torch.Tensor | None]
    receives: Mapping[int, torch.Tensor | None]
    while_in_flight: Callable[[], None] | None = None
    borrowed: list[Any] | None = None


# An algorithm yields its rounds. The scheduler asks for the next round once every receive of this one has
# arrived and every send has been delivered or read.
Rounds = Generator[Round, None, None]


class Slot(NamedTuple):
    """One of the slots that this rank has offered to a sender."""

    sender: int
    number: int


class Call(NamedTuple):
    """A call whose arguments have been checked."""

    name: str  # What the profiler calls it.
    text: str  # Describes the call. Every rank must give the same text.
    rounds: Rounds
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    tag: int | None = None  # A collective has no tag.


class Operation:
    """One send, receive or collective.

    An operation on CUDA tensors begins once the caller's stream has reached the call, and works on the
    group's stream. The operation ends only when that work has finished, so its results are then valid on
    every stream.
    """

    # A small send is short enough for these defaults to matter, so they belong to the class.
    started_at: float | None = None
    has_begun = False
    source = ANY_RANK
    error: GroupError | None = None
    borrowed: list[Any] | None = None  # The current round's.
    # What the round's transfers must follow: the group's stream, unless that was idle as the round began.
    after: torch.cuda.Stream | Literal[False] = False
    wakeup_armed = False  # Whether the end of the round's transfers will wake the scheduler.
    _is_ending = False
    inputs_ready: Any = None  # An event of the caller's stream, unless that had no work left at the call.
    _outputs_ready: Any = None

    # `CollectiveOrder` keeps a collective's place in the order in these fields.
    call_stack: Sequence[CodeType] = ()
    scope_chain: frozenset[int] = frozenset()
    overtakes: "Operation | None" = None
    fingerprint = b""  # A collective has a fingerprint only if it overtakes another on some rank.
    is_confirming = False  # Whether the barrier that follows a fingerprint has begun.

    def __init__(self, call: Call, timeout: float, stream: torch.cuda.Stream | None) -> None:
        # The inputs are kept because the group's stream may read them after the algorithm has dropped them.
        _, self.text, self.rounds, self._inputs, self.outputs, self.tag = call
        self.stream = stream
        self.timeout = timeout
        self.ended = Latch()

        self.blocking_scopes: set[int] = set()  # The scopes that must close before the collective begins.
        # The collectives that overtake this one, and that the scheduler has not queued yet.
        self.overtakers: set[Operation] = set()

        # The state of the current round.
        self.pending_senders: set[int] = set()  # The ranks whose message has not arrived.
        self.pending_readers: set[int] = set()  # The ranks that have not acknowledged a `ReadyToSend`.
        self.transfers: Transfers = []
        self.acks: Transfers = []
        # Each item is a sender, a serial number and a read.
        self.acks_owed: list[tuple[int, int, crossdock.Transfer]] = []
        self.tickets: list[bytes] = []
        # Each revocation holds a tensor's storage until the revocation has ended.
        self.revocations: list[crossdock.Transfer] = []
        self.remotes: list[crossdock.Remote] = []
        self.slots: list[Slot] = []  # This rank's slots that the operation may read until it ends.

        self._releases: deque[Callable[[], object]] = deque()

    @classmethod
    def finished(cls, call: Call, stream: torch.cuda.Stream | None = None) -> "Operation":
        """Returns an operation that has succeeded without the scheduler."""
        operation = cls(call, 0.0, stream)
        operation.end()
        return operation

    def hold_storages(self, endpoint: crossdock.Endpoint) -> None:
        """Makes torch refuse to free or move the tensors' memory until the operation ends.

        The thread that made the call runs this, so the operation may end on another thread meanwhile.
        """
        if self._is_ending:
            return
        with outside_dispatch_modes(), contextlib.suppress(ValueError):  # The endpoint may have closed.
            for tensor in (*self._inputs, *self.outputs):
                if tensor.is_sparse:  # The inputs hold its indices and values.
                    continue
                # An empty region holds the storage as any region does, but registers no memory.
                empty = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage(), 0, (0,), (1,))
                self._releases.append(endpoint.register(empty).close)
        if self._is_ending:
            self.release_storages()

    def release_storages(self) -> None:
        if self._releases:
            call_all(self._releases)

    def is_large(self) -> bool:
        """Whether the call's first tensor is too large for a slot."""
        tensors = self._inputs or self.outputs
        return bool(tensors) and tensors[0].nbytes > SLOT_BYTES

    def has_ended(self) -> bool:
        return self.ended.is_set

    def start(self) -> None:
        """Starts the timeout, unless `restart_timeout` has done so."""
        if self.started_at is None:
            self.started_at = time.monotonic()

    def inputs_are_ready(self) -> bool:
        """Whether the caller's stream has reached the call.

        The host polls the event. If the group's stream waited for the event instead, failing the operation
        would have to wait for the caller's stream too.
        """
        return self.inputs_ready is None or bool(self.inputs_ready.query())

    def restart_timeout(self, timeout: float) -> None:
        """Replaces the timeout, and counts it from now. Any thread may call this."""
        self.started_at = time.monotonic()
        self.timeout = timeout

    def is_overdue(self, now: float) -> bool:
        # `restart_timeout` writes `started_at` first. Reading in the reverse order never pairs the new
        # timeout with the old start.
        timeout = self.timeout
        return self.started_at is not None and now - self.started_at >= timeout

    def device_has_finished(self) -> bool:
        """Whether the group's stream has run the operation's work. Call this only after the last round."""
        if self._outputs_ready is None:
            if (stream := still_busy(self.stream)) is None:
                return True
            self._outputs_ready = stream.record_event()
        return bool(self._outputs_ready.query())

    def awaited_ranks(self) -> set[int]:
        """The ranks that the current round is waiting for."""
        in_flight = {rank for rank, transfer in self.transfers + self.acks if not transfer.done()}
        return self.required_ranks() | in_flight

    def required_ranks(self) -> set[int]:
        """The ranks without which the current round can't succeed."""
        return (
            self.pending_senders
            | self.pending_readers
            | {rank for rank, transfer in self.transfers if transfer.error}
        )

    def end(self, error: GroupError | None = None) -> None:
        if not self.ended.is_set:
            self.error = error
        self._inputs, self.borrowed, self._is_ending = [], None, True
        self.release_storages()
        self.ended.set()

    def result(self) -> list[torch.Tensor]:
        """Returns the outputs of an operation that has ended, or raises a copy of its error."""
        if self.error:
            raise type(self.error)(*self.error.args) from self.error.__cause__
        return self.outputs
