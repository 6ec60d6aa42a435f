"""What sending and receiving share: the lease, and ending only once the blocks are safe.

Once it has started, only the office's thread calls its methods.
"""

import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import crossdock
from crossdock._runtime.latch import Latch
from crossdock.kv._checksum import checksum
from crossdock.kv._errors import Expired, copy_of
from crossdock.kv._mail import Member
from crossdock.kv._part import Placement
from crossdock.kv._plan import Cut, Plan
from crossdock.kv._protocol import Key, Message, describe_failure, read_failure

if TYPE_CHECKING:
    from crossdock.kv._office import Office

# In one ticket or transfer, unless a single layer has more. It is part of the wire format.
MAX_UNITS = 1 << 20

_numbers = itertools.count(1)


@dataclass(eq=False)
class Share:
    """What moves of one part between two workers."""

    placement: Placement
    plan: Plan
    tokens: range
    cuts: list[Cut] = field(default_factory=list)
    unmoved: set[int] = field(default_factory=set)  # layers whose transfer has yet to be posted

    def agree(self, tokens: range) -> None:
        self.tokens = tokens
        self.cuts = self.plan.cuts(self.placement.part.layout, self.placement.table, tokens)
        self.unmoved = set(self.plan.layers)

    def spans(self, layers: range) -> list[crossdock.Span]:
        return self.placement.part.spans(layers, self.cuts)

    def groups(self) -> list[range]:
        """Its layers, in as few groups as a span can list."""
        layers, most = (
            self.plan.layers,
            max(MAX_UNITS // max(sum(len(cut.offsets) for cut in self.cuts), 1), 1),
        )
        return [layers[first : first + most] for first in range(0, len(layers), most)]


@dataclass(eq=False)
class Leg:
    """A hand-off's dealings with one other worker."""

    member: Member
    key: Key
    shares: dict[str, Share]
    serial: int | None = None  # unknown to a receiver until the offer comes
    finished: bool = False  # nothing more is needed from that worker
    foreseen: bytes = b""
    transfers: list[crossdock.Transfer] = field(default_factory=list)


class Exchange(ABC):
    def __init__(
        self,
        office: "Office",
        request: str,
        sending: bool,
        routes: Sequence[tuple[Member, dict[str, Plan]]],
        placements: dict[str, Placement],
        lease: float,
    ) -> None:
        self.office, self.endpoint, self.request = office, office.mail.endpoint, request
        self.number = next(_numbers)
        self.placements = placements
        self.legs = [
            Leg(
                member,
                Key(member.worker, request, sending),
                {
                    name: Share(placements[name], plan, placements[name].tokens)
                    for name, plan in plans.items()
                    if name in placements
                },
            )
            for member, plans in routes
        ]
        self.deadline = time.monotonic() + lease
        self.error: crossdock.Error | None = None
        self.routes: set[tuple[str, str]] = set()
        self.decided = Latch()  # the outcome is known
        self.ended = Latch()  # and the blocks are safe
        self.renewed = False
        self._over = False
        self._checksums_due = 0
        self._stopping: list[crossdock.Transfer] = []  # cancelled, with slices still in flight
        self._fences: dict[bytes, crossdock.Transfer | None] = {}

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def handle(self, leg: Leg, message: Message) -> None:
        """Raises ValueError if the message makes no sense now."""

    @abstractmethod
    def advance(self) -> None:
        """Succeeds if all is there."""

    @abstractmethod
    def awaited(self) -> str:
        """What has yet to happen, in words."""

    def on_success(self) -> None:
        return

    def start(self) -> None:
        self.office.leases.add(self)
        for leg in self.legs:
            self.office.heartbeats.follow(leg, self)
        self.begin()

    def attempt(self, step: Callable[..., None], *arguments: Any) -> None:
        """Takes a step unless the outcome is known. Whatever goes wrong in it fails the hand-off."""
        try:
            if not self._over:
                step(*arguments)
        except Exception as error:
            self.end(
                error
                if isinstance(error, crossdock.Error)
                else crossdock.Error(f"the hand-off failed: {error}")
            )

    def on_message(self, leg: Leg, message: Message) -> None:
        message.refuse_unknown_fields()
        if message.kind == "abort":
            leg.serial = None  # it needs no telling
            leg.finished = True
            self.end(read_failure(message, leg.member.name))
        elif message.kind == "renew":
            self.extend(message.fields.number("seconds"))
        else:
            self.handle(leg, message)
            self.advance()

    def tell(self, leg: Leg, kind: str, after: Sequence[crossdock.Transfer] = (), **fields: Any) -> None:
        if leg.serial is not None:
            letter = self.office.mail.write(leg.key, leg.serial, kind, **fields)
            self.office.mail.post(leg.member.peer, letter, after, partial(self._on_end, leg))

    def add_transfer(self, leg: Leg, transfer: crossdock.Transfer) -> None:
        leg.transfers.append(transfer)
        self.office.mail.pending.add(transfer, partial(self._on_end, leg))

    def export(self, spans: list[crossdock.Span], access: Any, after: Any) -> bytes:
        ticket = self.endpoint.export(spans, access, after=after)
        self._fences[ticket] = None
        return ticket

    def open(self, leg: Leg, ticket: bytes, share: Share, layers: range) -> crossdock.Remote:
        remote = self.endpoint.open(ticket)
        if remote.peer != leg.member.peer or remote.nbytes != len(layers) * share.plan.layer_bytes(
            share.tokens
        ):
            raise ValueError(f"{leg.member.name!r} sent a ticket that doesn't fit the plan")
        return remote

    def sum_up(self, share: Share, after: list[Any], then: Callable[[bytes], None]) -> None:
        def conclude(job: Future[bytes]) -> None:
            self._checksums_due -= 1
            self.attempt(lambda: then(job.result()))
            self.settle()

        job = self.office.checksums.submit(
            checksum, share.placement, share.plan, share.tokens, after, self.decided
        )
        self._checksums_due += 1
        job.add_done_callback(lambda _: self.office.submit(conclude, job))

    def extend(self, seconds: float) -> None:
        self.deadline = max(self.deadline, time.monotonic() + seconds)

    def renew(self, seconds: float) -> None:
        self.extend(seconds)
        self.renewed = True
        for leg in self.legs:
            self.tell(leg, "renew", seconds=seconds)

    def suspect(self, leg: Leg, error: crossdock.Error) -> None:
        """Fails the hand-off, unless messages that have come already finish the leg or explain better."""

        def check() -> None:
            if not leg.finished:
                self.end(error)

        self.office.check_soon(self, check)

    def check_lease(self) -> None:
        if time.monotonic() >= self.deadline:
            raise Expired(f"the lease of {self.request!r} ran out while waiting for {self.awaited()}")
        self.office.leases.add(self)

    def end(self, error: crossdock.Error | None) -> None:
        if self._over:
            return
        self._over, self.error = True, error and copy_of(error)
        self.office.release(self)
        for leg in self.legs:
            if error:
                with contextlib.suppress(ValueError):  # the endpoint has closed, which peers will learn
                    self.tell(leg, "abort", **describe_failure(error))
            for transfer in leg.transfers:
                transfer.cancel(wait=False)
                if not transfer.done():
                    self._stopping.append(transfer)
                if transfer.transport and transfer.path:
                    self.routes.add((transfer.transport, transfer.path))
        if self._stopping:
            self.office.mail.pending.hurry()
        self.settle()
        self.decided.set()

    def settle(self) -> None:
        """Ends the hand-off once its outcome is known and nothing can touch its blocks."""
        if not self._over or self.ended.is_set:
            return
        if self._fences:
            self._revoke_tickets()
        while self._stopping and self._stopping[-1].done():
            self._stopping.pop()
        if self._fences or self._stopping or self._checksums_due:
            return
        if self.error is None:
            self.on_success()  # before the caller wakes, since it may close the endpoint at once
        self.office.forget(self)
        self.ended.set()
        self.decided.set()

    def _on_end(self, leg: Leg, transfer: crossdock.Transfer) -> None:
        if not self._over and (error := transfer.error):
            self.suspect(leg, error)
        else:
            self.office.wake(self)  # The quicker wake-up is a notification, which a full queue refuses.

    def _revoke_tickets(self) -> None:
        unfenced = []
        try:
            for ticket, earlier in list(self._fences.items()):
                if earlier is None or earlier.done():
                    # Again, if it has ended: that says at once whether it is fenced.
                    fence = self._fences[ticket] = self.endpoint.revoke(ticket, wait=False)
                    if fence.done() and fence.error is None:
                        del self._fences[ticket]
                    else:
                        unfenced.append(fence)
                        self.office.mail.pending.add(fence, lambda _: self.office.wake(self))
        except ValueError:
            # The endpoint is closing, which revokes everything. Closing the regions proves the fence. Closing
            # the endpoint would too, but could take an error that is meant for the application's own call.
            with contextlib.suppress(crossdock.Error):
                for placement in self.placements.values():
                    placement.part.close()
                self._fences.clear()
        if unfenced:
            self.office.advance_after(self, unfenced)
