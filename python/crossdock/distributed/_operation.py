"""One call on a group, from when it is made until it has ended."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

import crossdock
from crossdock._runtime.copies import outside_dispatch_modes
from crossdock._runtime.latch import Latch, call_all
from crossdock.distributed._errors import GroupError

ANY_RANK = -1
_NO_STREAM = contextlib.nullcontext()


class Round(NamedTuple):
    """A message to and from each of some ranks. A tensor is contiguous; None is a message with no data."""

    sends: Mapping[int, torch.Tensor | None]
    receives: Mapping[int, torch.Tensor | None]
    meanwhile: Callable[[], None] | None = None


# It is resumed once all of a round has arrived, and all that it sent has been taken.
Rounds = Generator[Round, None, None]


@contextlib.contextmanager
def _using(stream: torch.cuda.Stream) -> Iterator[None]:
    # The device first: going back to a new thread's stream would make a context on GPU 0.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class Operation:
    """With CUDA tensors it works on the group's stream, once the caller's has reached the call.

    It ends only once that work has finished, so its results are then valid on every stream.
    """

    def __init__(
        self,
        call: str,
        rounds: Rounds,
        inputs: list[torch.Tensor],
        outputs: list[torch.Tensor],
        timeout: float,
        tag: int | None,
        stream: torch.cuda.Stream | None,
    ) -> None:
        self.call = call  # the ranks must agree on it
        self.rounds = rounds
        self._inputs = inputs  # the group's stream may read them after the rounds has let go
        self.outputs = outputs
        self.tag = tag  # None for a collective
        self.stream = stream
        self.timeout = timeout
        self.since: float | None = None
        self.has_begun = False
        self.source = ANY_RANK
        self.error: GroupError | None = None
        self.ended = Latch()

        # A collective's place in line: see `CollectiveOrder`.
        self.callers: Sequence[CodeType] = ()
        self.lineage: frozenset[int] = frozenset()
        self.holders: set[int] = set()  # turns that must end before it begins
        self.overtakes: Operation | None = None
        self.overtakers: set[Operation] = set()  # admitted ahead of it, and not yet in line
        self.fingerprint = b""  # of its callers, if it has overtaken another

        self.missing: set[int] = set()  # ranks whose message has yet to come
        self.readers: set[int] = set()  # ranks that have yet to read what they were offered
        self.transfers: list[tuple[int, crossdock.Transfer]] = []
        self.receipts: list[tuple[int, crossdock.Transfer]] = []
        self.tickets: list[bytes] = []
        self.revocations: list[crossdock.Transfer] = []  # each holds a tensor's storage until it has ended
        self.remotes: list[crossdock.Remote] = []
        self.rings = False  # whether the end of its transfers will wake the driver

        self._releases: deque[Callable[[], object]] = deque()
        self._is_ending = False
        self._inputs_ready: Any = torch.cuda.current_stream(stream.device).record_event() if stream else None
        self._outputs_ready: Any = None

    def hold_storages(self, endpoint: crossdock.Endpoint) -> None:
        """Until it ends, torch refuses to free or move its tensors' memory. From the caller's thread."""
        if self._is_ending:
            return
        with outside_dispatch_modes(), contextlib.suppress(ValueError):  # the endpoint has closed
            for tensor in (*self._inputs, *self.outputs):
                # An empty region holds its storage like any other, and registers nothing.
                empty = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage(), 0, (0,), (1,))
                self._releases.append(endpoint.register(empty).close)
        if self._is_ending:
            call_all(self._releases)

    def start(self) -> None:
        if self.since is None:
            self.since = time.monotonic()

    def inputs_are_ready(self) -> bool:
        """Had the group's stream waited for them instead, giving up would have to wait as well."""
        return not self.stream or bool(self._inputs_ready.query())

    def limit(self, timeout: float) -> None:
        """From any thread."""
        self.since = time.monotonic()
        self.timeout = timeout

    def is_overdue(self, now: float) -> bool:
        timeout = self.timeout  # before `since`, the reverse of `limit`
        return self.since is not None and now - self.since >= timeout

    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        return _using(self.stream) if self.stream else _NO_STREAM

    def device_has_finished(self) -> bool:
        """Once its rounds has."""
        if not self.stream:
            return True
        if self._outputs_ready is None:
            self._outputs_ready = self.stream.record_event()
        return bool(self._outputs_ready.query())

    def awaited(self) -> set[int]:
        moving = {rank for rank, transfer in self.transfers + self.receipts if not transfer.done()}
        return self.stuck_on() | moving

    def stuck_on(self) -> set[int]:
        """The ranks whose loss means that it can't succeed."""
        return self.missing | self.readers | {rank for rank, transfer in self.transfers if transfer.error}

    def end(self, error: GroupError | None = None) -> None:
        if not self.ended.is_set:
            self.error = error
        self._inputs, self._is_ending = [], True
        call_all(self._releases)
        self.ended.set()

    def outcome(self) -> list[torch.Tensor]:
        if self.error:
            raise type(self.error)(*self.error.args) from self.error.__cause__
        return self.outputs
